"""Write docs/commands.md from the commands' help text: ``python -m tests.docs.command_reference``."""

import textwrap
from collections import Counter
from typing import NamedTuple

import typer

from tests.docs.command_lines import COMMANDS
from tests.docs.pages import LINE_LENGTH, ROOT

PAGE = ROOT / "docs" / "commands.md"
REGENERATE_COMMAND = "python -m tests.docs.command_reference"
SHARED_OPTION_MIN_COMMANDS = 3
PARAMETERS = [parameter for command in COMMANDS.values() for parameter in command.params]
INTRODUCTION = f"""# Commands

<!-- Generated from the help text by `{REGENERATE_COMMAND}`. -->

`kbgate COMMAND --help` prints the same descriptions. A failure prints its cause on stderr and exits with a nonzero
status. Each command has a [Python API](api.md#python-api-of-each-command)."""


class OptionRow(NamedTuple):
    flags: str
    value: str
    description: str


def render_page():
    """Return the Markdown of docs/commands.md."""
    shared_rows = _find_shared_rows()
    file_rows = dict.fromkeys(map(_build_row, filter(_is_file_option, PARAMETERS)))
    sections = [
        INTRODUCTION,
        *(part for name, command in COMMANDS.items() for part in _render_section(name, command, shared_rows)),
        "## Shared options",
        _render_table(shared_rows),
        "## File options",
        "These specify [how to read a file](files.md). A command takes the options for the columns that it reads.",
        _render_table(sorted(file_rows, key=lambda row: "-column" in row.flags)),
    ]
    return "\n\n".join(sections) + "\n"


def _render_section(name, command, shared_rows):
    summary, _, example = (" ".join(part.split()) for part in command.help.partition("Example: "))
    usage_parameters = [parameter for parameter in command.params if _is_argument(parameter)]
    usage_parameters += [
        parameter for parameter in command.params if parameter.required and not _is_argument(parameter)
    ]
    usage = " ".join(["kbgate", name, *map(_format_usage, usage_parameters)])
    rows = [_build_row(parameter) for parameter in command.params if parameter.help and not _is_file_option(parameter)]
    yield f"## {name}"
    yield _wrap_paragraph(f"`{usage}`: {summary}")
    yield f"```sh\n{example}\n```"
    if command_rows := [row for row in rows if row not in shared_rows]:
        yield _render_table(command_rows)
    notes = ["It takes the [file options](#file-options)."] if any(map(_is_file_option, command.params)) else []
    if flags := [f"`{row.flags}`" for row in rows if row in shared_rows]:
        notes.append(f"[Shared options](#shared-options): {', '.join(flags)}.")
    if notes:
        yield _wrap_paragraph(" ".join(notes))


def _find_shared_rows():
    """Return the rows of shared options. A flag with several descriptions shares only the most frequent one."""
    options = [parameter for parameter in PARAMETERS if not (_is_argument(parameter) or _is_file_option(parameter))]
    shared_rows = {}
    for row, count in Counter(map(_build_row, options)).most_common():
        if count >= SHARED_OPTION_MIN_COMMANDS:
            shared_rows.setdefault(row.flags, row)
    return sorted(shared_rows.values())


def _is_argument(parameter):
    return parameter.param_type_name == "argument"


def _is_file_option(parameter):
    return parameter.name.startswith("table_")


def _format_usage(parameter):
    if not _is_argument(parameter):
        return f"{min(parameter.opts, key=len)} {parameter.metavar}"
    return parameter.metavar if parameter.required else f"[{parameter.metavar.strip('[]')}]"


def _build_row(parameter):
    has_default = parameter.default is not None and parameter.default is not False
    description = f"{parameter.help} Default: `{parameter.default}`." if has_default else parameter.help
    if _is_argument(parameter):
        return OptionRow(parameter.metavar.strip("[]"), "", description)
    flags = ", ".join(sorted(parameter.opts, key=len) + parameter.secondary_opts)
    value = parameter.get_help_record(typer.Context(COMMANDS["demo"]))[0].split()[-1]
    return OptionRow(flags, "" if parameter.is_flag else value, description)


def _render_table(rows):
    cells = [(f"`{' '.join(filter(None, (row.flags, row.value)))}`", row.description) for row in rows]
    lines = [" | ".join(cell.replace("|", r"\|").replace("*", r"\*") for cell in pair) for pair in cells]
    return "\n".join(["| Argument | Description |", "|---|---|", *(f"| {line} |" for line in lines)])


def _wrap_paragraph(paragraph):
    return textwrap.fill(paragraph, LINE_LENGTH, break_on_hyphens=False, break_long_words=False)


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
