"""Word segmentation for networks with word embeddings."""

import re
import unicodedata
from functools import cache
from typing import Any

# Japanese is split at script changes, which needs no dictionary. Runs of kanji or hiragana are split into pairs.
_WORD = re.compile(r"[\u4e00-\u9fff々]{1,2}|[\u3041-\u3096]{1,2}|[\u30a1-\u30faー]+|[^\W\u3040-\u9fff]+|\S")


def split_words(text: str, language: str) -> list[str]:
    """Return the words of ``text``, each prefixed with ``language`` so that no two languages share an embedding."""
    normalized = unicodedata.normalize("NFKC", text).casefold()
    words = _load_chinese_segmenter().cut(normalized) if language.startswith("zh") else _WORD.findall(normalized)
    return [f"{language}:{word}" for word in words if not word.isspace()]


@cache
def _load_chinese_segmenter() -> Any:
    import jieba

    # jieba's own initialization reads and writes jieba.cache in the shared temporary directory, and logs to stderr.
    segmenter = jieba.Tokenizer()
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter
