"""Inference with the neural branch: tokenization, batching by length, and the backend call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import regex
from numpy.typing import NDArray

from kbgate.model.backends import Backend, pad_inputs
from kbgate.progress import track_task
from kbgate.text.segmentation import split_words

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_BATCH_TOKENS = 512  # larger batches are no faster on a CPU, and need more padding
_CJK = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
_CJK_SPACES = regex.compile(rf"(?<={_CJK}) +|(?<! ) ++(?={_CJK})")


@dataclass(frozen=True)
class TextTokenizer:
    """A tokenizer that is never reconfigured, and so is thread-safe."""

    backend_tokenizer: Tokenizer
    word_languages: tuple[str, ...] = ()  # by language ID, to select a word segmenter; empty for a subword vocabulary
    joins_cjk: bool = True  # remove the spaces next to Chinese and Japanese characters; false in format 1

    def encode_batch(
        self, texts: Sequence[str], language_ids: NDArray[np.int64]
    ) -> tuple[list[list[int]], NDArray[np.bool_]]:
        """Return at least one token ID for each of ``texts``, and a mask of the texts that were truncated."""
        texts = [text.encode("utf-8", "replace").decode() for text in texts]  # the tokenizer rejects lone surrogates
        if self.joins_cjk:
            texts = [_CJK_SPACES.sub("", text) if " " in text else text for text in texts]
        if self.word_languages:
            words = [split_words(text, self.word_languages[i]) for text, i in zip(texts, language_ids, strict=True)]
            encodings = self.backend_tokenizer.encode_batch_fast(words, is_pretokenized=True)
        else:
            encodings = self.backend_tokenizer.encode_batch_fast(texts)
        truncated = np.array([bool(encoding.overflowing) for encoding in encodings])
        return [encoding.ids or [0] for encoding in encodings], truncated


@dataclass(frozen=True)
class NeuralBranch:
    """A network's backend and its tokenizer."""

    tokenizer: TextTokenizer
    backend: Backend
    allow_padding: bool = True  # padding perturbs low-order bits, which quantization amplifies into a different score

    def compute_logits(
        self, texts: Sequence[str], type_vectors: NDArray[np.float32], language_ids: NDArray[np.int64]
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Return the concatenated logits of all tasks, and a mask of truncated texts. ``texts`` must not be empty."""
        sequences, truncated = self.tokenizer.encode_batch(texts, language_ids)
        batches, logits = batch_by_length(sequences, allow_padding=self.allow_padding), []
        with track_task("Running the network", len(texts)) as advance:
            for rows in batches:
                inputs = pad_inputs([sequences[row] for row in rows], type_vectors[rows], language_ids[rows])
                logits.append(self.backend(inputs))
                advance(len(rows))
        return np.concatenate(logits)[np.concatenate(batches).argsort()], truncated


def batch_by_length(sequences: Sequence[Sequence[int]], *, allow_padding: bool = True) -> list[list[int]]:
    """Group the indices of ``sequences``, shortest first, into batches of up to ``MAX_BATCH_TOKENS`` padded tokens."""
    batches: list[list[int]] = []
    for row in sorted(range(len(sequences)), key=lambda row: len(sequences[row])):
        has_capacity = batches and (len(batches[-1]) + 1) * len(sequences[row]) <= MAX_BATCH_TOKENS
        if not (has_capacity and (allow_padding or len(sequences[row]) == len(sequences[batches[-1][0]]))):
            batches.append([])
        batches[-1].append(row)
    return batches
