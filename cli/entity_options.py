"""The options of the commands that return entities or fuzzy mentions."""

from typing import Annotated

import typer

from kbgate.errors import KbgateError

Fuzzy = Annotated[bool, typer.Option("--fuzzy", help="Also find names by sound and despite typos.")]
WithEntities = Annotated[
    bool, typer.Option("--entities/--no-entities", help="Add slots and KB records to a prediction.")
]
AttributeValues = Annotated[
    list[str] | None,
    typer.Option("--attribute", metavar="NAME=VALUE", help="Skip records with another value of NAME. Repeatable."),
]


def parse_attributes(arguments: list[str] | None) -> dict[str, str]:
    """Convert the ``arguments`` of ``--attribute`` to a dict."""
    attributes: dict[str, str] = {}
    for argument in arguments or ():
        name, separator, value = map(str.strip, argument.partition("="))
        if not (name and separator):
            raise KbgateError(f"--attribute must be NAME=VALUE, such as region=CN, got {argument!r}.")
        if attributes.setdefault(name, value) != value:
            raise KbgateError(f"--attribute has two values for {name!r}, and a record has only one. Pass one of them.")
    return attributes
