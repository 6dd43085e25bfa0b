import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from kbgate import Classifier, KbgateError, Linker
from kbgate.model.manifest import FORMAT_VERSION, MANIFEST_FILE, write_manifest
from kbgate.model.serialization import load_model, write_model
from kbgate.text.normalization import FORMAT_1_NORMALIZATION
from tests import tiny

TEXTS = ["播放纸月亮", "搜索剑落长安", "明天会下雨吗"]


def update_manifest(model_directory, **changes):
    manifest = json.loads((model_directory / MANIFEST_FILE).read_bytes())
    write_manifest(model_directory, manifest | changes)


@pytest.fixture
def model_directory(trained, tmp_path):
    return shutil.copytree(trained.fast, tmp_path / "model")


@pytest.mark.parametrize("preset", ["fast", "accurate", "paper"])
def test_copied_model_loads_without_original_directory_or_backbone(trained, tmp_path, preset):
    original_directory = getattr(trained, preset)
    expected = Classifier.load(original_directory).predict_many(TEXTS)
    copied_directory = shutil.copytree(original_directory, tmp_path / "我的 模型")
    kb = shutil.copy(trained.kb, tmp_path)
    renamed_directory = trained.directory.rename(tmp_path / "renamed")
    try:
        assert Classifier.load(copied_directory, kb=kb).predict_many(TEXTS) == expected
    finally:
        renamed_directory.rename(trained.directory)


def test_saved_model_contains_no_pickle_or_training_text(trained):
    files = list(trained.accurate.iterdir())
    assert {file.suffix for file in files} == {".json", ".safetensors", ".onnx"}
    model_bytes = b"".join(file.read_bytes() for file in files)
    for example in tiny.build_examples():
        assert example.text.encode() not in model_bytes
        assert json.dumps(example.text)[1:-1].encode() not in model_bytes


def test_load_rejects_newer_format_and_reports_both_versions(model_directory):
    update_manifest(model_directory, format_version=FORMAT_VERSION + 6)
    with pytest.raises(KbgateError, match=f"version {FORMAT_VERSION + 6}.*version {FORMAT_VERSION}.*Upgrade"):
        Classifier.load(model_directory)


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[: len(data) // 2], lambda data: bytes(len(data))], ids=["truncated", "zeroed"]
)
def test_load_reports_corruption_of_any_file(trained, tmp_path, corrupt):
    model_directory = shutil.copytree(trained.accurate, tmp_path / "model")
    for file in model_directory.iterdir():
        original_bytes = file.read_bytes()
        file.write_bytes(corrupt(original_bytes))
        with pytest.raises(KbgateError, match="is corrupt"):
            Classifier.load(model_directory, device="cpu")
        file.write_bytes(original_bytes)


def test_load_rejects_edited_manifest_and_accepts_reformatted_one(model_directory):
    path, expected = model_directory / MANIFEST_FILE, Classifier.load(model_directory).predict_many(TEXTS)
    path.write_bytes(json.dumps(json.loads(path.read_bytes()), indent=4).replace("\n", "\r\n").encode())
    assert Classifier.load(model_directory).predict_many(TEXTS) == expected
    path.write_bytes(path.read_bytes().replace(b'"longest": 2', b'"longest": 3'))
    with pytest.raises(KbgateError, match=f"{MANIFEST_FILE} was edited"):
        Classifier.load(model_directory)


def test_bit_flip_in_any_file_is_reported_or_harmless(trained, tmp_path):
    model_directory, rng = shutil.copytree(trained.accurate, tmp_path / "model"), np.random.default_rng(0)
    expected, reported_count = Classifier.load(model_directory, kb=trained.kb).predict_many(TEXTS), 0
    for file in sorted(filter(Path.is_file, model_directory.rglob("*"))):
        original_bytes = file.read_bytes()
        for bit in rng.integers(8 * len(original_bytes), size=300 if file.name == MANIFEST_FILE else 20).tolist():
            damaged = bytearray(original_bytes)
            damaged[bit // 8] ^= 1 << bit % 8
            file.write_bytes(damaged)
            try:
                assert Classifier.load(model_directory, kb=trained.kb).predict_many(TEXTS) == expected
            except KbgateError:
                reported_count += 1
        file.write_bytes(original_bytes)
    assert reported_count > 350


@pytest.mark.parametrize(("name", "cause"), [("absent", "does not exist"), (".", f"has no {MANIFEST_FILE}")])
def test_load_rejects_directory_without_manifest(tmp_path, name, cause):
    with pytest.raises(KbgateError, match=cause):
        Classifier.load(tmp_path / name)


def test_load_rejects_missing_kb_without_creating_it(model_directory, tmp_path):
    model = Classifier.load(model_directory).model
    knowledge = json.loads((model_directory / MANIFEST_FILE).read_bytes())["knowledge"]
    update_manifest(
        model_directory,
        knowledge=knowledge | {"kb_path": str(tmp_path / "missing.sqlite"), "kb_from_model": "../missing.sqlite"},
    )
    with pytest.raises(KbgateError, match=r"missing\.sqlite, which is missing.*--kb"):
        Classifier.load(model_directory)
    with pytest.raises(KbgateError, match="needs one"):
        Classifier(model, Linker(None))
    assert not (tmp_path / "missing.sqlite").exists()


def test_model_works_with_kb_that_has_different_normalization(model_directory, tmp_path):
    kb = tiny.build_kb(tmp_path / "kb.sqlite")
    options = replace(kb.normalization, simplify=False)
    with kb.change("configure") as change:
        change.set_folding(options)
    assert Classifier.load(model_directory, kb=kb).predict_many(TEXTS) == Classifier.load(model_directory).predict_many(
        TEXTS
    )


def test_model_files_have_equal_permissions(trained):
    assert len({path.stat().st_mode for path in trained.accurate.iterdir()}) == 1


@pytest.mark.parametrize("name", ["accurate", "joint"])
def test_write_model_keeps_format_1_keys_and_arrays(tmp_path, name):
    source_directory = Path(__file__).parents[1] / "released" / "format-1" / name
    expected = json.loads((source_directory / MANIFEST_FILE).read_bytes())
    model = load_model(source_directory, device="cpu")
    write_model(
        model,
        tmp_path,
        network_config=expected["neural"]["network"],
        slot_configs={},
        final_directory=Path("/nowhere/model"),
    )
    actual = json.loads((tmp_path / MANIFEST_FILE).read_bytes())
    for linear in filter(None, (task["linear"] for task in actual["tasks"].values())):
        assert linear["shape"].pop("folding") == FORMAT_1_NORMALIZATION.to_json()
        if linear["gate"]:
            assert (linear["gate"].pop("version"), linear["gate"].pop("fuzzy")) == (1, False)
    assert not actual["neural"].pop("joins_cjk")
    changed_keys = dict.fromkeys(("format_version", "files", "checksum", "entity_rules"))
    assert actual | changed_keys == expected | changed_keys
    for path in source_directory.glob("linear-*"):
        np.testing.assert_equal(load_file(tmp_path / path.name), load_file(path))
