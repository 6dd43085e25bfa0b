"""The ``kbgate`` command: its subcommands, and the top-level error handler."""

import os
import sys
from typing import Annotated

import typer

from kbgate.cli import annotate, check, compare, demo, evaluate, kb, link, predict, select, serve, train, train_joint
from kbgate.cli.escaping import install_escaping_streams
from kbgate.cli.output import report_to_stderr
from kbgate.errors import SERVING_OMITTED_PACKAGES, KbgateError, make_missing_packages_error

app = typer.Typer(
    help="Route short utterances with a knowledge base that changes daily, without retraining.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(kb.app, name="kb")
for module in (demo, link, check, train, train_joint, evaluate, predict, annotate, compare, select, serve):
    app.add_typer(module.app)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"kbgate {version('kbgate')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line."""
    # Arguments and paths must be decoded as UTF-8 in any locale, and Python selects that encoding only at start-up.
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    install_escaping_streams()
    try:
        with report_to_stderr():
            app(sys.argv[1:], prog_name="kbgate")
    except KbgateError as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        if error.name not in SERVING_OMITTED_PACKAGES:
            raise
        sys.exit(f"Error: {make_missing_packages_error('This command', error.name)}")
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"Error: {prefix}{error.strerror or error}. Check the path, its permissions and the free disk space.")
