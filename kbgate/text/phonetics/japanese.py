"""Japanese readings, from MeCab with the IPA dictionary."""

import re
import threading
import unicodedata
from functools import cache
from typing import Any

KANA = re.compile(r"[ぁ-ゖァ-ヺｦ-ﾝ]")
KANJI = re.compile(r"[々㐀-鿿]")
TO_KATAKANA = {code_point: code_point + 0x60 for code_point in range(ord("ぁ"), ord("ゖ") + 1)}
TO_HIRAGANA = {katakana: hiragana for hiragana, katakana in TO_KATAKANA.items()}
_SAME_SOUNDS = str.maketrans("ヂヅヲヰヱァィゥェォヮヵヶ", "ジズオイエアイウエオワカケ")
_V_SYLLABLES = {"ヴア": "バ", "ヴイ": "ビ", "ヴエ": "ベ", "ヴオ": "ボ", "ヴ": "ブ"}
_V_SYLLABLE = re.compile("|".join(_V_SYLLABLES))
_LONG_VOWEL = re.compile(r"([ァ-ヺ])ー+")
_SECOND_VOWELS = {"A": "ア", "I": "イ", "U": "ウ", "E": "イ", "O": "ウ"}  # as in けい and こう
_SILENT = re.compile(r"[\W_]+")
_NODE_FORMAT = r"%m\\t%f[7]\\n"  # the surface form and the reading
_tagger_lock = threading.Lock()  # a MeCab tagger reuses one lattice


def is_japanese_charset(text: str) -> bool:
    """Return True if Shift JIS has all the kanji of ``text``. Most Chinese sentences fail this test."""
    kanji = "".join(KANJI.findall(text))
    return len(kanji.encode("cp932", "ignore")) == 2 * len(kanji)


def read_words(text: str) -> list[tuple[int, str, str]]:
    """Return the offset, surface form and reading of each word of ``text``. An unknown word is its own reading."""
    words = []
    for run in re.finditer(r"[\w・\u3099\u309a]{1,1000}", text):  # MeCab needs text without NULs and surrogates
        with _tagger_lock:
            lines = _load_tagger().parse(run[0]).split("\n")
        offset = run.start()
        for surface, _, reading in (line.partition("\t") for line in lines if line):
            words.append((offset, surface, reading if reading and KANJI.search(surface) else surface))
            offset += len(surface)
    return words


def read_name(name: str) -> str:
    """Return the most likely reading of ``name``, with kanji that the dictionary lacks left as they are."""
    return "".join(reading for _, _, reading in read_words(name)) if KANJI.search(name) else name


def normalize_reading(reading: str) -> str:
    """Return ``reading`` in katakana, with one spelling for each sound and no punctuation."""
    katakana = unicodedata.normalize("NFKC", reading).casefold().translate(TO_KATAKANA).translate(_SAME_SOUNDS)
    katakana = _V_SYLLABLE.sub(lambda match: _V_SYLLABLES[match[0]], _SILENT.sub("", katakana))
    return _LONG_VOWEL.sub(lambda match: match[1] + _SECOND_VOWELS.get(unicodedata.name(match[1])[-1], ""), katakana)


@cache
def _load_tagger() -> Any:
    import fugashi
    import ipadic

    return fugashi.GenericTagger(rf"{ipadic.MECAB_ARGS} -F {_NODE_FORMAT} -U %m\\n -E \\n")
