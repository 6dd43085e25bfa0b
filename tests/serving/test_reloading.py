import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from kbgate.linking.linker import Linker
from kbgate.live import Live
from kbgate.model.classifier import Classifier
from kbgate.pipelines.exporting import snapshot
from kbgate.pipelines.importing import import_names
from kbgate.pipelines.opening import InferenceConfig
from kbgate.pipelines.serving import snapshots
from kbgate.pipelines.serving.app import create_app
from kbgate.pipelines.serving.snapshots import LiveSnapshot
from tests import tiny
from tests.serving.fixtures import install_model, retarget_symlink
from tests.serving.server_process import create_local_session, run_app, run_server, wait_until

# An import that is killed after writing its rows and before committing.
KILLED_IMPORT_SCRIPT = """
import os, signal, sys
from kbgate.kb.versioning import Revision
from kbgate.pipelines.importing import import_names
Revision.commit = lambda self: os.kill(os.getpid(), signal.SIGKILL)
import_names(sys.argv[1], sys.argv[2])
"""


def get_titles(version):
    """Return the two titles that are unique to ``version``."""
    return [f"甲{version}号", f"乙{version}号"]


def test_requests_stay_consistent_during_repeated_and_killed_imports(model, kb, tmp_path):
    texts = ["，".join(get_titles(version)[index] for version in (*range(2, 22), 99)) for index in (0, 1)]
    titles_path, stop_event, seen_versions = tmp_path / "titles.csv", threading.Event(), set()

    def write_titles(version):
        titles_path.write_text("name,type\n" + "".join(f"{title},song\n" for title in get_titles(version)), "utf-8")

    def run_client(client_index):
        body = {"texts": texts, "names": [{"name": "老王", "type": "song"}] * (client_index % 4 == 0)}
        latest_version = 0
        with create_local_session() as session:
            while not stop_event.is_set():
                response = session.post(server.url + ("/link", "/predict")[client_index % 2], json=body, timeout=60)
                assert response.status_code == 200
                payload = response.json()
                assert payload["kb_version"] >= latest_version
                latest_version = payload["kb_version"]
                mention_texts = [mention["text"] for result in payload["results"] for mention in result["mentions"]]
                assert mention_texts == (get_titles(latest_version) if latest_version > 1 else [])
                seen_versions.add(latest_version)
                time.sleep(0.03)

    with run_server(tmp_path / "log", model, "--kb", kb.path) as server, ThreadPoolExecutor(16) as pool:
        clients = [pool.submit(run_client, client_index) for client_index in range(16)]
        try:
            for version in range(2, 22):
                if version == 12:
                    write_titles(99)
                    assert (
                        subprocess.run([sys.executable, "-c", KILLED_IMPORT_SCRIPT, titles_path, kb.path]).returncode
                        == -9
                    )
                write_titles(version)
                assert import_names(titles_path, kb).version == version
                wait_until(lambda: kb.version in seen_versions or any(future.done() for future in clients))
        finally:
            stop_event.set()
        for future in clients:
            future.result()
    assert seen_versions >= set(range(2, 22))


def test_server_reloads_retargeted_symlink_and_recovers_from_invalid_file(model, kb, tmp_path):
    link, invalid_file = tmp_path / "current", tmp_path / "invalid_file"
    invalid_file.write_text("not a database")

    retarget_symlink(link, snapshot(kb, tmp_path / "monday").path)
    with run_server(tmp_path / "log", model, "--kb", link) as server:
        retarget_symlink(link, invalid_file)
        wait_until(lambda: server.get_health()["status"] == "degraded")
        assert "not a kbgate knowledge base" in server.get_health()["kb"]["error"]
        assert "kbgate_kb_failing 1.0" in server.get("/metrics").text
        assert server.predict_label("搜索纸月亮") == "music"

        tiny.add_names(kb, ("雾港来信", "novel"))
        retarget_symlink(link, snapshot(kb, tmp_path / "tuesday").path)
        wait_until(lambda: server.get_health()["status"] == "ok")
        assert (server.get_health()["kb_version"], server.predict_label("搜索雾港来信")) == (2, "novel")

        tiny.add_names(kb, ("雾港来信续", "dish"))
        snapshot(kb, tmp_path / "tuesday", overwrite=True)
        wait_until(lambda: server.get_health()["kb_version"] == 3)
        assert server.predict_label("搜索雾港来信续") == "cookbook"
    assert server.log_path.read_text("utf-8").count("cannot be loaded") == 1


def test_live_reloads_linker_in_background(kb):
    with Live(Linker(kb), interval=0.01) as live:
        first = live.current
        tiny.add_names(kb, ("雾港来信", "song"))
        wait_until(lambda: live.current.link("雾港来信"))
    assert first.link("雾港来信") == []


def test_live_keeps_classifier_while_kb_is_missing_and_follows_new_options(model, kb, tmp_path):
    retarget_symlink(link := tmp_path / "current", kb.path)
    live = Live(Classifier.load(model, kb=link))
    assert not live.reload()
    link.unlink()
    assert not live.reload()
    assert str(link) in live.error
    assert live.current.predict("搜索紙月亮").label == "music"
    with kb.change("configure") as change:
        change.set_folding(replace(kb.normalization, simplify=False))
    retarget_symlink(link, kb.path)
    assert live.reload()
    assert (live.error, live.current.linker.version) == (None, 2)


def test_server_follows_replaced_and_retargeted_model_and_survives_invalid_one(model, other_model, kb, tmp_path):
    link, ids = tmp_path / "current", [Classifier.load(path).id for path in (model, other_model)]
    retarget_symlink(link, install_model(model, tmp_path / "first"))

    def get_model_id():
        return server.post("/predict", {"texts": ["播放纸月亮"]}).json()["model_id"]

    with run_app(create_app(link, config=InferenceConfig(kb))) as server:
        install_model(other_model, tmp_path / "first")
        wait_until(lambda: get_model_id() == ids[1])

        damaged_file = install_model(model, tmp_path / "second") / "linear-0.safetensors"
        damaged_file.write_bytes(b"")
        retarget_symlink(link, tmp_path / "second")
        wait_until(lambda: server.get_metrics()["kbgate_model_failing"])
        health = server.get_health()
        assert (health["status"], health["model"]["id"], get_model_id()) == ("degraded", ids[1], ids[1])
        assert "is corrupt" in health["model"]["error"]
        tiny.add_names(kb, ("雾港来信", "novel"))
        wait_until(lambda: server.get_health()["kb_version"] == 2)

        shutil.copy(model / damaged_file.name, damaged_file)
        wait_until(lambda: server.get_health()["status"] == "ok")
        assert (get_model_id(), server.predict_label("搜索雾港来信")) == (ids[0], "novel")


def test_model_that_is_replaced_while_loading_is_discarded(model, other_model, tmp_path, monkeypatch):
    directory, load_classifier = install_model(model, tmp_path / "model"), snapshots.load_classifier
    live = LiveSnapshot(directory, InferenceConfig())
    assert not live.reload()

    def load_during_replacement(*arguments):
        classifier = load_classifier(*arguments)
        install_model(other_model, directory)
        return classifier

    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "load_classifier", load_during_replacement)
        live.request_reload()
        assert (live.reload(), live.model_error) == (False, None)
    assert live.reload()
    assert live.current.classifier.id == Classifier.load(other_model).id


def test_kb_without_known_domain_is_degraded_and_does_not_replace_usable_one(model, kb, tmp_path):
    link = tmp_path / "current"
    retarget_symlink(link, snapshot(kb, tmp_path / "usable").path)
    with run_app(create_app(model, config=InferenceConfig(link))) as server:
        retarget_symlink(link, tiny.build_kb(tmp_path / "other", redirects={"song": "audio"}).path)
        wait_until(lambda: server.get_health()["status"] == "degraded")
        assert "no name in any domain that the model knows" in server.get_health()["kb"]["error"]
        assert "no name in any domain" in server.get("/").text
        assert server.predict_label("搜索青瓷记") == "novel"
    assert "no name in any domain" in LiveSnapshot(model, InferenceConfig(link)).kb_error


def test_linker_tables_are_replaced_past_candidate_limit(model, monkeypatch):
    live, texts = LiveSnapshot(model, InferenceConfig()), ["播放晚风油差", "搜索青瓷记"]
    linker = live.current.classifier.linker
    monkeypatch.setattr(snapshots, "MAX_INTERNED_CANDIDATES", limit := linker.candidate_count)
    assert not live.reload()
    expected = linker.link_many(texts, fuzzy=True)
    assert live.reload()
    assert live.current.classifier.linker.candidate_count <= limit
    assert live.current.classifier.linker.link_many(texts, fuzzy=True) == expected
