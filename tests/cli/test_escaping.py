import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

TEXT = "a\x1b]0;title\x07\x9b2J\rb\x1b[8m"
ESCAPED_PREFIX = r"a\x1b]0;title\x07\u009b2J\rb"
SCRIPT = f"""
import logging, sys, typer
from kbgate import KbgateError
from kbgate.cli import app, output

@app.app.command()
def show():
    typer.echo({TEXT!r})
    typer.echo(output.highlight_spans("play 晴天", [(5, 7)]))
    sys.stdout.buffer.write({TEXT!r}.encode() + b"\\n")
    output.echo_json({TEXT!r})
    logging.getLogger("kbgate").warning({TEXT!r})
    sys.stderr.write("\\r50%")
    raise KbgateError({TEXT!r})

app.main()
"""
COMMAND = [sys.executable, "-X", "utf8", "-c", SCRIPT, "show"]


def test_results_logs_and_errors_are_escaped_on_terminal_and_styles_are_kept():
    controller, terminal = pty.openpty()
    chunks = []
    with subprocess.Popen(COMMAND, stdout=terminal, stderr=terminal), os.fdopen(controller, "rb", 0) as stream:
        os.close(terminal)
        with suppress(OSError):  # Linux reports the end of a terminal's output as EIO
            chunks.extend(iter(lambda: stream.read(4096), b""))
    text = b"".join(chunks).decode()
    assert text.count(ESCAPED_PREFIX + r"\x1b[8m") == 4
    assert "play \x1b[36m\x1b[1m\x1b[4m晴天\x1b[0m" in text
    assert text.count("\x1b") == 4
    assert "\r50%" in text


def test_piped_output_is_escaped_and_json_stays_valid():
    result = subprocess.run(COMMAND, capture_output=True, encoding="utf-8")
    echoed, highlighted, _, encoded = result.stdout.splitlines()
    assert echoed.startswith(ESCAPED_PREFIX)
    assert highlighted == "play 晴天"
    assert json.loads(encoded) == TEXT
    assert result.stderr.count(ESCAPED_PREFIX) == 2
