"""The NAME arguments and the ``--from`` option of the manual edits."""

from pathlib import Path
from typing import Annotated

import typer

from kbgate.cli.options import is_data_file
from kbgate.errors import KbgateError

Names = Annotated[list[str] | None, typer.Argument(metavar="NAME...", show_default=False)]
NamesFile = Annotated[
    Path | None, typer.Option("--from", metavar="FILE", help="Also read names from FILE, such as kb audit's output.")
]
MAX_LISTED_NAMES = 3


def check_name_arguments(arguments: list[str] | None, file: Path | None) -> list[str]:
    """Return the distinct ``arguments``. Reject one that is a data file, or none at all without ``file``."""
    names = list(dict.fromkeys(arguments or ()))
    for name in names:
        if is_data_file(name):
            raise KbgateError(f"{name} is a file. To read the names in it, pass --from {name}, or use kb import.")
    if not (names or file):
        raise KbgateError("No names were specified. Pass NAME arguments or --from FILE.")
    return names
