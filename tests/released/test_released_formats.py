"""Backward compatibility of saved formats. Never regenerate these fixtures: add a directory for each new format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from kbgate import Classifier, Fact, KnowledgeBase, Linker
from kbgate.model.backends import GRAPH_FILE, OnnxBackend, pad_inputs
from kbgate.model.manifest import MANIFEST_FILE
from kbgate.networks.torch_backend import TorchBackend, load_network

FORMAT_1_DIRECTORY = Path(__file__).with_name("format-1")
EXPECTED = json.loads((FORMAT_1_DIRECTORY / "answers.json").read_text("utf-8"))


@pytest.fixture
def fixture_directory(tmp_path):
    return shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "format-1")


def test_format_1_kb_keeps_names_blocks_and_history(fixture_directory):
    kb = KnowledgeBase.open(fixture_directory / "kb.sqlite")
    mentions = Linker(kb).link("今天放雾港和紙月亮")
    actual = [(mention.text, mention.types, mention.domains, mention.entities) for mention in mentions]
    assert actual == [("雾港", ("song",), ("music",), ("雾港来信",)), ("紙月亮", ("song",), ("music",), ())]
    assert (kb.version, kb.get_blocked_names(), kb.stats().names) == (2, ["今天"], EXPECTED["names"])
    with kb.change("undo") as change:
        change.roll_back()
    assert Linker(kb).link("雾港") == []


def test_format_2_kb_keeps_keys_records_removals_and_history(tmp_path):
    kb = KnowledgeBase.open(shutil.copy(FORMAT_1_DIRECTORY.with_name("format-2") / "kb.sqlite", tmp_path))
    kb.verify()
    text = "今天放雾港和紙月亮，远航二，艾琳沃德，wind down mix, cafe noel, salt plus sky, the long winter, 星河"
    assert [mention.text for mention in Linker(kb).link(text)] == [
        *("雾港", "紙月亮", "远航二", "艾琳沃德"),
        *("wind down mix", "cafe noel", "salt plus sky", "the long winter"),
    ]
    facts = list(kb.iter_facts())
    assert Fact("雾港来信", "song", ["雾港"], "1", 950, ["林小满"], {"year": "2003"}, "wu gang lai xin") in facts
    # A lookup finds a stored name only while its key is computed in the same way.
    assert [fact.name for fact in facts if not kb.lookup(fact.name)] == []
    assert [(entry.id, entry.status) for entry in kb.lookup("雾港来信")] == [("1", "linked"), ("2", "removed")]
    assert (kb.version, kb.get_blocked_names(), kb.sources()[1].max_turnover) == (3, ["今天"], 0.5)
    with kb.change("undo") as change:
        change.roll_back()
    assert kb.lookup("雾港")[0].popularity == 900
    kb.verify()


@pytest.mark.parametrize("model", EXPECTED["models"])
def test_format_1_model_reproduces_recorded_predictions(fixture_directory, model):
    classifier = Classifier.load(fixture_directory / model, device="cpu")
    for row, expected in zip(classifier.predict_tasks(EXPECTED["texts"]), EXPECTED["models"][model], strict=True):
        actual = {task: [result.label, pytest.approx(result.score, abs=1e-3)] for task, result in row.items()}
        assert actual == expected


def test_format_1_model_uses_names_added_to_its_kb(fixture_directory):
    with KnowledgeBase.open(fixture_directory / "kb.sqlite").change("add") as change:
        change.add([Fact("鹿角甜酥", "dish")])
    assert Classifier.load(fixture_directory / "accurate").predict("搜索鹿角甜酥").label == "cookbook"


def test_format_1_network_has_equal_logits_on_torch_and_onnx_backends(fixture_directory):
    model_directory = fixture_directory / "accurate"
    assert (model_directory / GRAPH_FILE).exists()
    network = load_network(
        model_directory, json.loads((model_directory / MANIFEST_FILE).read_bytes())["neural"]["network"]
    )
    inputs = pad_inputs([[2, 9, 3], [2, 3]], np.zeros((2, 3), np.float32), np.zeros(2, np.int64))
    expected = OnnxBackend(model_directory, threads=1)(inputs)
    np.testing.assert_allclose(TorchBackend(network, torch.device("cpu"))(inputs), expected, atol=1e-4)


def test_format_2_model_reproduces_recorded_labels_and_entities(tmp_path):
    directory = shutil.copytree(FORMAT_1_DIRECTORY.with_name("format-2"), tmp_path / "saved")
    answers = json.loads((directory / "answers.json").read_text("utf-8"))
    predictions = Classifier.load(directory / "accurate", device="cpu").parse_many(list(answers))
    for prediction, expected in zip(predictions, answers.values(), strict=True):
        entities = [
            [item.text, item.slot, item.id, pytest.approx(item.score, abs=0.01)] for item in prediction.entities
        ]
        assert [prediction.label, pytest.approx(prediction.score, abs=0.01), entities] == expected
