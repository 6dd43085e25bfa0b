"""The argument and the options of the commands that read a log."""

from pathlib import Path
from typing import Annotated

import typer

Log = Annotated[Path, typer.Argument(metavar="LOG", help="Unlabeled utterances, or - for standard input.")]
LogModel = Annotated[Path, typer.Option("--model", metavar="MODEL", help="The model that reads the log.")]
LogTask = Annotated[str | None, typer.Option(metavar="NAME", help="For a joint model with several tasks: the task.")]
