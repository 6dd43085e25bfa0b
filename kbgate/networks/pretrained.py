"""Loading a pretrained transformer, and patching its tokenizer so that it loses no letters."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError
from tokenizers import Regex, Tokenizer, models, normalizers

from kbgate.errors import KbgateError
from kbgate.networks.backbones import TransformerBackbone

_KANA = "".join(filter(str.isalpha, map(chr, range(0x3041, 0x30FD))))
_DEFAULT_MAX_POSITIONS, _RESERVED_POSITIONS = 1024, 2  # RoBERTa-style models offset their position ids by 2


class PretrainedBackbone(NamedTuple):
    """A backbone and its tokenizer."""

    backbone: TransformerBackbone
    tokenizer: Tokenizer


def load_backbone(
    directory: Path, texts: Sequence[str], *, layers: int | None, max_tokens: int, use_inner_layer: bool = False
) -> PretrainedBackbone:
    """Load the first ``layers`` layers of the model in ``directory``, with tokens for the letters of ``texts``."""
    with _translate_load_errors(directory):
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder model")
        config.num_hidden_layers = min(layers or config.num_hidden_layers, config.num_hidden_layers)
        transformer, loading_info = transformers.AutoModel.from_pretrained(
            directory, config=config, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        if missing_keys := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
            raise ValueError(f"it has no weights for {missing_keys[0]}")
        auto_tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        if not hasattr(auto_tokenizer, "backend_tokenizer"):
            raise ValueError(f"its {type(auto_tokenizer).__name__} is not a fast tokenizer, which inference requires")
        tokenizer = Tokenizer.from_str(auto_tokenizer.backend_tokenizer.to_str())
        tokenizer.no_padding()
        max_positions = getattr(config, "max_position_embeddings", _DEFAULT_MAX_POSITIONS)
        tokenizer.enable_truncation(min(max_tokens, max_positions - _RESERVED_POSITIONS))
        _patch_normalizer(tokenizer, auto_tokenizer.unk_token_id)
        if isinstance(tokenizer.model, models.WordPiece):
            tokenizer = _extend_vocabulary(tokenizer, transformer, "".join(sorted(set(_KANA).union(*texts))))
    return PretrainedBackbone(TransformerBackbone(transformer, use_inner_layer=use_inner_layer), tokenizer)


def _patch_normalizer(tokenizer: Tokenizer, unknown_id: int | None) -> None:
    steps: list[Any] = [normalizers.NFKC()]
    if unknown_id in tokenizer.encode("Q").ids:
        steps.append(normalizers.Lowercase())
    original = tokenizer.normalizer
    if isinstance(original, normalizers.BertNormalizer) and original.normalize_str("バ") != "バ":
        # Stripping all combining marks would merge バス and パス, so strip only Latin accents.
        original.strip_accents = False
        steps += [normalizers.NFD(), normalizers.Replace(Regex("[\u0300-\u036f]"), ""), normalizers.NFC()]
    tokenizer.normalizer = normalizers.Sequence(steps + ([original] if original else []))


def _extend_vocabulary(tokenizer: Tokenizer, transformer: Any, characters: str) -> Tokenizer:
    """Add a token for each missing letter in ``characters``: WordPiece maps a word that contains one to [UNK]."""
    config = json.loads(tokenizer.to_str())
    vocabulary, subword_prefix = config["model"]["vocab"], config["model"]["continuing_subword_prefix"]
    unknown_id = vocabulary[config["model"]["unk_token"]]
    letters = sorted(filter(str.isalpha, set(tokenizer.normalizer.normalize_str(characters))))
    base_ids = {
        prefix + letter: vocabulary.get(prefix + unicodedata.normalize("NFD", letter)[0], unknown_id)
        for letter in letters
        for prefix in ("", subword_prefix)
        if prefix + letter not in vocabulary
    }
    old_size = transformer.get_input_embeddings().num_embeddings
    vocabulary.update({token: token_id for token_id, token in enumerate(base_ids, old_size)})
    embeddings = transformer.resize_token_embeddings(old_size + len(base_ids), mean_resizing=False).weight.data
    noise = torch.randn(len(base_ids), embeddings.shape[1], generator=torch.Generator().manual_seed(0))
    embeddings[old_size:] = embeddings[list(base_ids.values())] + noise * embeddings[:old_size].std() / 2
    return Tokenizer.from_str(json.dumps(config))


@contextmanager
def _translate_load_errors(path: Path) -> Iterator[None]:
    """Raise load failures as ``KbgateError``, and suppress the warnings about intentionally unused layers."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except ImportError as error:
        cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        raise KbgateError(
            f"Cannot use {path} as a backbone, because it needs a package that is not installed ({cause}). "
            "Install the package, or choose a backbone that has tokenizer.json."
        ) from error
    except (OSError, ValueError, AttributeError, RuntimeError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise KbgateError(f"Cannot use {path} as a backbone: {cause}. Choose a BERT-like text encoder.") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
