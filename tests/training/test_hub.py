"""Backbone lookup. The hub client reads its environment on import, so each case runs in a subprocess."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kbgate import KbgateError
from kbgate.training import presets
from kbgate.training.hub import PINNED_COMMITS, get_backbone_commit, locate_backbone
from tests.sources.mock_site import MockResponse, MockSite

NAME, COMMIT = "tiny/bert", "c" * 40
SCRIPT = """
import sys
from kbgate.errors import KbgateError
from kbgate.training import hub

hub.HUB_TIMEOUT_SECONDS = float(sys.argv[2])
hub.PINNED_COMMITS = {sys.argv[1]: sys.argv[3]} if sys.argv[3] else {}
try:
    print(hub.locate_backbone(sys.argv[1]))
except KbgateError as error:
    sys.exit(f"Error: {error}")
"""


@pytest.fixture
def hub(trained):
    """A mock hub that serves one model."""
    files = {file.name: file.read_bytes() for file in Path(trained.bert).iterdir()} | {"tf_model.h5": b"unused"}
    digests = {name: hashlib.sha1(body).hexdigest() for name, body in files.items()}
    with MockSite() as site:
        handler = site.RequestHandlerClass
        site.RequestHandlerClass = type("Handler", (handler,), {"do_HEAD": handler.do_GET})
        model_info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
        site.pages = {f"/api/models/{NAME}": model_info}
        for revision in ("main", COMMIT):
            site.pages[f"/api/models/{NAME}/revision/{revision}"] = model_info
            site.pages[f"/api/models/{NAME}/tree/{revision}"] = tree
            for name, body in files.items():
                headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{digests[name]}"'}
                site.pages[f"/{NAME}/resolve/{revision}/{name}"] = MockResponse(body, headers=headers)
        yield site


@pytest.fixture
def run_lookup(tmp_path):
    def run_subprocess(endpoint, *, timeout=20, pin="", **variables):
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TRANSFORMERS"))
        }
        environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"} | variables
        command = [sys.executable, "-c", SCRIPT, NAME, str(timeout), pin]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8", timeout=120
        )
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run_subprocess


def assert_error_has_offline_hints(result):
    assert result.returncode == 1
    [message] = result.stderr.splitlines()
    assert all(hint in message for hint in ("HF_ENDPOINT", "HF_HUB_OFFLINE", "--backbone", "--preset fast"))


def test_mirror_download_is_cached_for_offline_use(run_lookup, hub, trained):
    result = run_lookup(hub.url)
    assert result.returncode == 0, result.stderr
    downloaded = {file.name: file.read_bytes() for file in Path(result.stdout.strip()).iterdir()}
    assert downloaded == {file.name: file.read_bytes() for file in Path(trained.bert).iterdir()}
    hub.requests.clear()
    assert run_lookup(hub.url).stdout == result.stdout
    assert hub.requests == []


def test_incomplete_download_is_completed(run_lookup, hub):
    directory = Path(run_lookup(hub.url).stdout.strip())
    (directory / "model.safetensors").resolve().unlink()
    (directory / "model.safetensors").unlink(missing_ok=True)
    assert (Path(run_lookup(hub.url).stdout.strip()) / "model.safetensors").is_file()


@pytest.mark.parametrize("damage", ["missing", "truncated", "missing without file list"])
def test_snapshot_with_invalid_tokenizer_config_is_repaired(run_lookup, hub, damage):
    path = Path(run_lookup(hub.url).stdout.strip()) / "tokenizer_config.json"
    expected = path.read_bytes()
    if damage == "truncated":
        path.resolve().write_bytes(expected[:5])
    else:
        path.unlink()
    if damage == "missing without file list":
        shutil.rmtree(path.parents[2] / "trees")
    assert run_lookup(hub.url).returncode == 0
    assert path.read_bytes() == expected


def test_pinned_commit_is_requested_and_then_needs_no_network(run_lookup, hub):
    directory = run_lookup(hub.url, pin=COMMIT).stdout
    assert get_backbone_commit(Path(directory.strip())) == COMMIT
    assert not any("main" in path for path in hub.paths)
    hub.requests.clear()
    assert run_lookup(hub.url, pin=COMMIT).stdout == directory
    assert hub.requests == []


def test_offline_cache_without_pinned_commit_is_used_with_warning(run_lookup, hub):
    directory = run_lookup(hub.url).stdout
    result = run_lookup(hub.url, pin="d" * 40, HF_HUB_OFFLINE="1")
    assert result.stdout == directory
    assert "lacks the pinned commit" in result.stderr


@pytest.mark.parametrize("language", ["zh", "en", "mul"])
def test_default_backbones_are_pinned(language):
    assert presets.get_paper_defaults(language, fine_tune=True)["backbone"] in PINNED_COMMITS
    assert presets.get_backbone_defaults(language, None)["backbone"] in PINNED_COMMITS


def test_offline_mode_sends_no_request(run_lookup, hub):
    assert_error_has_offline_hints(run_lookup(hub.url, HF_HUB_OFFLINE="1"))
    assert hub.requests == []


@pytest.mark.parametrize("is_listening", [False, True])
def test_unreachable_hub_gives_single_error(run_lookup, is_listening):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        assert_error_has_offline_hints(run_lookup(f"http://127.0.0.1:{server.getsockname()[1]}", timeout=0.5))


def test_unknown_model_is_not_reported_as_network_error(run_lookup, hub):
    hub.pages[f"/{NAME}/resolve/main/config.json"] = MockResponse(status=401, headers={"X-Error-Code": "RepoNotFound"})
    assert f"has no model {NAME}" in run_lookup(hub.url).stderr


def test_invalid_local_path_is_not_looked_up_on_hub(tmp_path):
    with pytest.raises(KbgateError, match="not a Hugging Face model"):
        locate_backbone(str(tmp_path))
    with pytest.raises(KbgateError, match="neither a directory nor"):
        locate_backbone(str(tmp_path / "absent"))
