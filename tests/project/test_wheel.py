import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.project.source_tree import LAYERS, ROOT, get_installed_parts

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the source tree, because a build leaves files that a later build would package."""
    copy = tmp_path_factory.mktemp("source")
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, copy / layer, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--no-build-isolation", "--wheel-dir", directory, source], check=True)
    [wheel_path] = directory.glob("*.whl")
    return wheel_path


def test_wheel_contains_every_file_under_one_package(source, wheel):
    files = [ROOT / path.relative_to(source) for layer in LAYERS for path in (source / layer).rglob("*.*")]
    with zipfile.ZipFile(wheel) as archive:
        archived = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert archived == {"/".join(get_installed_parts(path)) for path in files}
    assert "kbgate/demo_data/utterances.tsv" in archived


def test_installed_demo_runs_offline_beside_user_modules_named_cli_and_pipelines(wheel, tmp_path):
    target, project = tmp_path / "site", tmp_path / "project"
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", target, wheel], check=True)
    (project / "pipelines").mkdir(parents=True)
    for name in ("cli.py", "pipelines/__init__.py"):
        (project / name).write_text("raise SystemExit('the user\\'s own module was imported')", "utf-8")
    result = subprocess.run(
        [sys.executable, target / "bin" / "kbgate", "demo", "--preset", "fast"],
        cwd=project,
        env=os.environ | {"PYTHONPATH": f"{project}{os.pathsep}{target}", "HF_HUB_OFFLINE": "1", "PYTHONVERBOSE": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0, result.stderr[-2000:]
    assert "after adding the song 雾港来信  music" in result.stdout
    # The checkout is installed too, and no module may be imported from it.
    assert str(target / "kbgate" / "pipelines" / "demo.py") in result.stderr
    assert not any(f"{ROOT / layer}{os.sep}" in result.stderr for layer in LAYERS)
