"""Extraction of kbgate commands from shell code, and their validation with the CLI's parser."""

import re
import shlex
from itertools import takewhile

import typer

from kbgate.cli.app import app

SHELL_LANGUAGES = ("", "sh", "bash", "shell", "console", "crontab")
_KBGATE_CALL_PATTERN = re.compile(r"(?:^|&&|[|;])\s*(?:\w+=\S+\s+)*(?:\S*bin/|python -m )?kbgate (.*)")


def _iter_commands(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _iter_commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


COMMANDS = dict(sorted(_iter_commands(typer.main.get_command(app)), key=lambda pair: pair[0].startswith("kb ")))


def extract_shell_lines(block):
    """Return the command lines in ``block``, without prompts and output."""
    if block.language not in SHELL_LANGUAGES:
        return []
    lines = block.text.replace("\\\n", " ").splitlines()
    if block.language == "console":
        return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    if block.language == "crontab":
        return [line.split(maxsplit=5)[5] for line in lines if line[:1].isdigit()]
    return [line.removeprefix("$ ") for line in lines if line.strip()]


def extract_kbgate_arguments(line):
    """Return the arguments of ``kbgate`` in ``line``, up to a redirection or separator; None if it is not called."""
    if call := _KBGATE_CALL_PATTERN.search(line):
        return list(takewhile(lambda word: word[:1] not in ">|&;", shlex.split(call[1], comments=True)))
    return None


def find_command_name(arguments):
    """Return the name of the command that ``arguments`` start with, or None."""
    return next((name for name in (" ".join(arguments[:2]), *arguments[:1]) if name in COMMANDS), None)


def validate_arguments(arguments):
    """Raise a usage error if ``arguments`` are invalid, without running the command."""
    if arguments in (["--help"], ["kb", "--help"]):
        return
    name = find_command_name(arguments)
    assert name, f"Unknown command: kbgate {shlex.join(arguments)}"
    command_arguments = arguments[len(name.split()) :]
    if command_arguments != ["--help"]:
        COMMANDS[name].make_context(name, command_arguments)


def get_flags(command):
    return {"--help", *(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))}
