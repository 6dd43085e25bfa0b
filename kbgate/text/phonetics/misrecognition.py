"""Synthetic recognizer and keyboard errors, for data augmentation."""

import re
import string

import numpy as np

from kbgate.text.phonetics.japanese import KANA, KANJI, TO_HIRAGANA, TO_KATAKANA, read_name
from kbgate.text.phonetics.pinyin import sample_confusable_character

_LATIN_WORD = re.compile(r"[A-Za-z]{3,}")
_SAME_SOUND_SPELLINGS = (
    ("ph", "f"), ("ck", "k"), ("ee", "ea"), ("ie", "y"), ("ai", "ay"), ("oo", "u"), ("ight", "ite"), ("er", "ur"),
    ("ca", "ka"), ("co", "ko"), ("s", "z"), ("i", "y"), ("ll", "l"), ("tt", "t"), ("nn", "n"), ("ow", "ou"),
)  # fmt: skip
_SECOND_ERROR_PROBABILITY = 0.2
_MIN_LENGTH_FOR_TWO_ERRORS = 3


def misrecognize(name: str, random: np.random.Generator) -> str:
    """Return ``name`` with a plausible recognition error, or unchanged if it has no Chinese, kana or Latin word.

    A Chinese name keeps its length. Japanese and Latin names may not.
    """
    if KANA.search(name):
        reading = read_name(name)
        variants = [reading.translate(TO_HIRAGANA), reading.translate(TO_KATAKANA)]
        return _choose([variant for variant in variants if variant != name] or [name], random)
    if positions := [match.start() for match in KANJI.finditer(name)]:
        has_two_errors = len(positions) >= _MIN_LENGTH_FOR_TWO_ERRORS and random.random() < _SECOND_ERROR_PROBABILITY
        characters = list(name)
        for position in random.permutation(positions)[: 1 + has_two_errors].tolist():
            characters[position] = sample_confusable_character(name[position], random)
        return "".join(characters)
    if words := list(_LATIN_WORD.finditer(name)):
        word = _choose(words, random)
        return name[: word.start()] + _misspell_word(word[0], random) + name[word.end() :]
    return name


def _misspell_word(word: str, random: np.random.Generator) -> str:
    """Return ``word`` with another spelling of one sound or, half of the time, with one wrong keystroke."""
    pairs = [pair for first, second in _SAME_SOUND_SPELLINGS for pair in ((first, second), (second, first))]
    respellings = [word.replace(old, new, 1) for old, new in pairs if old in word]
    if respellings and random.random() < 0.5:
        return _choose(respellings, random)
    index, letter = int(random.integers(1, len(word))), _choose(list(string.ascii_lowercase), random)
    head, tail = word[:index], word[index + 1 :]
    typos = [head + tail, head + letter + tail, head + letter + word[index:], head[:-1] + word[index] + head[-1] + tail]
    return _choose([typo for typo in typos if typo.lower() != word.lower()], random)


def _choose[T](options: list[T], random: np.random.Generator) -> T:
    return options[random.integers(len(options))]
