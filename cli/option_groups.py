"""Groups of command-line options that a command receives as one argument."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

type Command = Callable[..., None]


def group_options(target: str, options: Mapping[str, Any], factory: Callable[..., Any]) -> Callable[[Command], Command]:
    """Replace the parameter ``target`` with ``options``, which default to None. It receives ``factory(**values)``."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command, eval_str=True)
        parameters = [parameter for name, parameter in signature.parameters.items() if name != target] + [
            inspect.Parameter(f"{target}_{name}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
            for name, option in options.items()
        ]

        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            group = factory(**{name: arguments.pop(f"{target}_{name}") for name in options})
            command(**arguments, **{target: group})

        run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate
