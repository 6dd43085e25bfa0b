import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from kbgate.errors import KbgateError
from kbgate.networks.pretrained import load_backbone
from kbgate.networks.torch_backend import choose_device
from tests import tiny


def load_test_backbone(directory, texts=(), layers=None):
    return load_backbone(Path(directory), texts, layers=layers, max_tokens=16)


def test_tokenizer_lowercases_when_vocabulary_lacks_uppercase(trained):
    tokenizer = load_test_backbone(trained.bert).tokenizer
    assert tokenizer.encode("打开QQ").tokens == ["[CLS]", "打", "开", "q", "##q", "[SEP]"]
    assert tokenizer.encode("打开ＱＱ").ids == tokenizer.encode("打开QQ").ids


def test_accent_stripping_preserves_voiced_kana(tmp_path):
    tokenizer = load_test_backbone(tiny.save_bert(tmp_path, lowercase=True)).tokenizer
    encodings = [tokenizer.encode(word) for word in ("バス", "パス", "ハス")]
    assert len({tuple(encoding.ids) for encoding in encodings}) == 3
    assert not any("[UNK]" in encoding.tokens for encoding in encodings)
    assert tokenizer.encode("Café").ids == tokenizer.encode("cafe").ids


def test_out_of_vocabulary_corpus_letters_get_distinct_embeddings(trained):
    backbone, tokenizer = load_test_backbone(trained.bert, ["鱻犇"])
    ids = tokenizer.encode("鱻犇", add_special_tokens=False).ids
    assert tokenizer.token_to_id("[UNK]") not in ids
    assert not torch.equal(*backbone.transformer.get_input_embeddings().weight[ids])


@pytest.mark.parametrize(("requested", "expected"), [(1, 1), (None, 2), (12, 2)])
def test_load_backbone_keeps_first_layers(trained, requested, expected):
    assert len(load_test_backbone(trained.bert, layers=requested).backbone.transformer.encoder.layer) == expected


def test_half_precision_weights_load_as_float32(trained, tmp_path):
    directory = shutil.copytree(trained.bert, tmp_path / "half")
    load_test_backbone(directory).backbone.transformer.half().save_pretrained(directory)
    assert {weight.dtype for weight in load_test_backbone(directory).backbone.parameters()} == {torch.float32}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_load_backbone_rejects_truncated_file(trained, tmp_path, name):
    path = shutil.copytree(trained.bert, tmp_path / "truncated") / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(KbgateError, match="as a backbone"):
        load_test_backbone(path.parent)


def test_load_backbone_rejects_missing_weights(trained, tmp_path):
    directory = shutil.copytree(trained.bert, tmp_path / "mismatched")
    save_file({"something.else": torch.zeros(2)}, directory / "model.safetensors", {"format": "pt"})
    with pytest.raises(KbgateError, match="as a backbone"):
        load_test_backbone(directory)


def test_load_backbone_rejects_remote_code_without_prompting(trained, tmp_path, monkeypatch):
    prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "n")
    path = shutil.copytree(trained.bert, tmp_path / "custom") / "config.json"
    overrides = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    with pytest.raises(KbgateError, match="custom code"):
        load_test_backbone(path.parent)
    assert prompts == []


@pytest.mark.parametrize(
    ("word_tokenizer", "message"), [("mecab", "not installed.*fugashi"), ("basic", "not a fast tokenizer")]
)
def test_load_backbone_explains_unusable_tokenizer(trained, tmp_path, monkeypatch, word_tokenizer, message):
    monkeypatch.setitem(sys.modules, "fugashi", None)
    directory = shutil.copytree(trained.bert, tmp_path / "japanese")
    (directory / "tokenizer.json").unlink()
    (directory / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    config = {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": word_tokenizer}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(KbgateError, match=message):
        load_test_backbone(directory)


def test_choose_device_rejects_unknown_name_and_lists_available_devices():
    with pytest.raises(KbgateError, match=r"no device 'cuda:99'.*cpu"):
        choose_device("cuda:99")
