"""Execution of a documentation page: its files are written, and its commands and Python blocks run, in order."""

import contextlib
import io
import shlex
import subprocess
from pathlib import Path

from kbgate.cli.app import app
from tests.docs.command_lines import extract_kbgate_arguments, extract_shell_lines, find_command_name
from tests.docs.pages import parse_blocks
from tests.serving.server_process import run_server

EXAMPLE_URLS = ("https://example.com", "http://probase.example.com")
EXAMPLE_SERVER = "localhost:8000"
# These need the internet or a cluster, so they are only parsed.
ONLINE_COMMANDS = ("pip install ", "kbgate kb build zh ", " --ray ")
SMALL_JOINT_SETTINGS = "small-joint.toml"


class PageRunner(contextlib.ExitStack):
    """Runs pages in the current directory. ``site`` mocks the examples' hosts. Started servers stop on exit."""

    def __init__(self, site):
        super().__init__()
        self.server = None
        self.outputs = []  # (source, stdout) of each command line and Python block
        self._site = site

    def run_page(self, page):
        for block in parse_blocks(page):
            if block.file_name:
                self.write_file(block)
            elif block.language == "python":
                self._run_python(block.text, page)
            for line in extract_shell_lines(block):
                self.run_line(line)

    def write_file(self, block):
        Path(block.file_name).write_text(self._rewrite_urls(block.text), "utf-8")

    def run_line(self, line):
        if any(pattern in line for pattern in ONLINE_COMMANDS):
            return
        arguments = extract_kbgate_arguments(self._rewrite_urls(line))
        if arguments is None:
            output = self._run_tool(line)
        elif arguments[0] == "serve":
            self.server, output = self.enter_context(run_server(Path("server.log"), *arguments[1:])), ""
        else:
            output = _run_kbgate(_add_offline_options(arguments))
            if " > " in line:
                Path(shlex.split(line, comments=True)[-1]).write_text(output, "utf-8")
        self.outputs.append((line, output))

    def get_output(self, substring):
        """Return the stdout of the last command line or Python block that contains ``substring``."""
        return [output for source, output in self.outputs if substring in source][-1]

    def _run_python(self, code, page):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(self._rewrite_urls(code), page.name, "exec"), {"__name__": "__main__"})
        self.outputs.append((code, output.getvalue()))

    def _run_tool(self, line):
        if line.startswith(f"curl {EXAMPLE_SERVER}/"):
            line = line.replace(EXAMPLE_SERVER, f"--noproxy '*' {self.server.url}")
        else:
            assert line.startswith("awk "), (
                f"Unsupported command. Handle it in _run_tool, or add it to ONLINE_COMMANDS: {line}"
            )
        return subprocess.run(line, shell=True, check=True, capture_output=True, encoding="utf-8").stdout

    def _rewrite_urls(self, text):
        for url in EXAMPLE_URLS:
            text = text.replace(url, self._site.url)
        return text


def _run_kbgate(arguments):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as output:
        exit_code = app(arguments, standalone_mode=False)
    assert not exit_code, f"kbgate {shlex.join(arguments)} exited with {exit_code}"
    return output.buffer.getvalue().decode()


def _add_offline_options(arguments):
    """Return ``arguments`` with a preset that downloads no backbone. The last value of an option takes precedence."""
    name = find_command_name(arguments)
    if name == "train-joint":
        Path(SMALL_JOINT_SETTINGS).write_text("word_width = 8\nlstm_width = 8\nepochs = 1\n", "utf-8")
        return [*arguments, "--preset", "paper", "--settings", SMALL_JOINT_SETTINGS]
    return [*arguments, "--preset", "fast"] if name in ("demo", "train", "cross-validate") else arguments
