import pytest

from kbgate import Fact, Settings
from kbgate.cli.app import app
from kbgate.pipelines.train import train
from tests import tiny
from tests.model.test_entities import SINGERS, build_span_examples
from tests.serving.fixtures import browser, kb, model, page, rows, trained  # noqa: F401

SONG = Fact("雾港来信", "song", id="s1", popularity=5, related=("林小满",))


def build_records_kb(path):
    records_kb = tiny.build_kb(path, redirects=tiny.REDIRECTS | {"singer": "music"})
    with records_kb.change("add records") as change:
        change.add([*(Fact(name, "singer") for name in SINGERS), SONG])
    return records_kb


@pytest.fixture(scope="session")
def slot_model(tmp_path_factory):
    """A read-only model with a slot tagger, whose knowledge base has ``SONG``."""
    directory = tmp_path_factory.mktemp("slots")
    kb_path = build_records_kb(directory / "kb.sqlite").path
    return train(list(build_span_examples()), directory / "model", kb=kb_path, settings=Settings(preset="fast")).model


@pytest.fixture
def records_kb(tmp_path):
    """A mutable knowledge base with the same contents as that of ``slot_model``."""
    return build_records_kb(tmp_path / "records.sqlite")


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in-process in ``tmp_path``, and returns its stdout."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        app(list(map(str, arguments)), prog_name="kbgate", standalone_mode=False)
        return capsys.readouterr().out

    return run_command
