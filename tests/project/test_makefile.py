"""How the Makefile selects an interpreter. No test here installs a package."""

import shutil
import subprocess
import sys

import pytest

from tests.project.source_tree import PYPROJECT, ROOT

PYTHON_VERSION = (ROOT / ".python-version").read_text("utf-8").strip()

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


@pytest.fixture
def checkout(tmp_path):
    """A Makefile, and a bin directory whose only Python fails the version check."""
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "bin").mkdir()
    for name in ("cat", "ls", "make"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    write_script(tmp_path / "bin" / "python3", "exit 1")
    return tmp_path


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n", "utf-8")
    path.chmod(0o755)


def run_make(checkout, target=".venv/pyvenv.cfg"):
    environment = {"PATH": str(checkout / "bin")}
    return subprocess.run(["make", target], cwd=checkout, env=environment, capture_output=True, encoding="utf-8")


def test_version_declarations_agree():
    assert PYPROJECT["project"]["requires-python"].startswith(f">={PYTHON_VERSION},")
    assert PYPROJECT["tool"]["mypy"]["python_version"] == PYTHON_VERSION
    for name in ("README.md", "README.zh.md"):
        assert f"Python {PYTHON_VERSION}" in (ROOT / name).read_text("utf-8")


@pytest.mark.parametrize("target", ["demo", "test"])
def test_make_stops_with_install_hint_without_interpreter_or_uv(checkout, target):
    result = run_make(checkout, target)
    assert result.returncode != 0
    assert result.stderr.startswith(f"kbgate needs Python {PYTHON_VERSION}, which was not found. Install it from")
    assert not (checkout / ".venv").exists()


def test_make_falls_back_to_uv(checkout):
    write_script(checkout / "bin" / "uv", 'echo "$@"')
    assert run_make(checkout).stdout == f"venv --clear --seed --python {PYTHON_VERSION} .venv\n"


def test_make_rebuilds_environment_of_other_python_once(checkout):
    write_script(checkout / "bin" / f"python{PYTHON_VERSION}", f'exec "{sys.executable}" "$@"')
    (checkout / ".venv" / "bin").mkdir(parents=True)
    for name in ("bin/python", "bin/pip", "pyvenv.cfg", ".installed"):
        write_script(checkout / ".venv" / name, "exit 1")
    assert run_make(checkout).returncode == 0
    assert f"version = {PYTHON_VERSION}" in (checkout / ".venv" / "pyvenv.cfg").read_text("utf-8")
    assert not (checkout / ".venv" / ".installed").exists()

    (checkout / ".venv" / ".installed").touch()
    assert run_make(checkout).returncode == 0
    assert (checkout / ".venv" / ".installed").exists()


def test_make_keeps_directory_that_is_not_an_environment(checkout):
    (checkout / ".venv").mkdir()
    (checkout / ".venv" / "notes.txt").touch()
    assert "not a virtual environment" in run_make(checkout).stderr
    assert (checkout / ".venv" / "notes.txt").exists()
