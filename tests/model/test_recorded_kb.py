import shutil

from kbgate import Classifier, KnowledgeBase, Settings
from kbgate.pipelines.train import train
from tests import tiny


def test_copied_project_uses_copied_kb_and_copied_model_uses_original_kb(trained, tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    original.mkdir()
    train(
        trained.corpus,
        original / "model",
        kb=tiny.build_kb(original / "kb.sqlite").path,
        settings=Settings(preset="fast"),
    )
    shutil.copytree(original, copy)
    tiny.add_names(KnowledgeBase.open(copy / "kb.sqlite"), ("雾港来信", "dish"))
    assert Classifier.load(copy / "model").predict("搜索雾港来信").label == "cookbook"

    # A KB at the recorded relative path is ignored if its id differs.
    model_copy = shutil.copytree(original / "model", tmp_path / "model")
    tiny.build_kb(tmp_path / "kb.sqlite")
    assert Classifier.load(model_copy).linker.kb.path.samefile(original / "kb.sqlite")


def test_load_warns_when_kb_has_none_of_model_domains(trained, tmp_path, caplog):
    Classifier.load(trained.fast, kb=tiny.build_kb(tmp_path / "other.sqlite", redirects={"song": "other"}))
    assert "other.sqlite has none of the domains" in caplog.text
