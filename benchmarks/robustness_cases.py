"""Seeded generators of the texts and KB additions that benchmarks/robustness.py measures."""

import csv
import random
from collections.abc import Sequence
from functools import cache

from benchmarks.harness import DATA_DIR, SHARED_DIR, read_gzip_lines
from kbgate import Fact
from kbgate.files.corpus import Example

CHAT_LABEL = "chat"
MESSAGE_LENGTHS = 40, 2_000
MAX_REQUEST_TITLE_LENGTH = 8
# The templates and the alphabets are model-written.
SINGER_TEMPLATES = {
    "with a verb": ("播放{}的{}", "我想听{}的{}", "放一下{}的{}", "搜索{}的{}"),
    "without a verb": ("{}的{}", "{}{}"),
}
CLEAR_TEMPLATES = {  # by label and the raw type of its titles
    ("video", "film"): ("我要看{}", "我想看{}", "看电影{}", "{}第三集"),
    ("music", "song"): ("我想听{}", "来一首{}", "播放{}这首歌"),
    ("novel", "novel"): ("我要看小说{}", "找一下{}这本小说"),
}
_FILLERS = "呃 嗯 啊 哦 唔 哈 诶 哎 呀 嘿 那个 这个 就是 那啥 然后 吧 呢 咳 噢 额".split()  # noqa: SIM905
_KEYBOARD_ROWS = "qwertyuiop", "asdfghjkl;", "zxcvbnm,./", "1234567890", "!@#$%^&*()"
_COMMON_HAN = [bytes([high, low]).decode("gb2312") for high in range(0xB0, 0xD7) for low in range(0xA1, 0xFF)]


def generate_long_messages(examples: Sequence[Example], count: int, rng: random.Random) -> list[str]:
    """Join chat rows of ``examples`` into ``count`` messages, with log-uniform lengths in ``MESSAGE_LENGTHS``."""
    texts, (shortest, longest) = [row.text for row in examples if row.label == CHAT_LABEL], MESSAGE_LENGTHS
    messages = []
    for _ in range(count):
        length, message = shortest * (longest / shortest) ** rng.random(), rng.choice(texts)
        while len(message) < length:
            message += "，" + rng.choice(texts)
        messages.append(message[:longest])
    return messages


def generate_noise(count: int, rng: random.Random) -> dict[str, list[str]]:
    """Return ``count`` strings of each kind of noise."""

    def generate_keyboard_run() -> str:
        return "".join(rng.choices(rng.choice(_KEYBOARD_ROWS), k=rng.randint(2, 7)))

    generators = {
        "fillers": lambda: "".join(rng.choices(_FILLERS, k=rng.randint(1, 5))),
        "keyboard": lambda: " ".join(generate_keyboard_run() for _ in range(rng.randint(1, 3))),
        "random characters": lambda: "".join(rng.choices(_COMMON_HAN, k=rng.randint(2, 12))),
        "repetition": lambda: "".join(rng.choices(_COMMON_HAN, k=rng.randint(1, 2))) * rng.randint(3, 8),
    }
    return {kind: [generate() for _ in range(count)] for kind, generate in generators.items()}


def generate_singer_requests(count: int, rng: random.Random) -> dict[str, list[str]]:
    """Return ``count`` requests of each kind for Chinese songs of data/songs, sampled by popularity."""
    rows = [row for row in csv.DictReader(read_gzip_lines(DATA_DIR / "songs" / "catalogue.csv.gz")) if row["artists"]]
    pairs = [(row["artists"].split("|")[0], row["name"], float(row["popularity"] or 1)) for row in rows]
    pairs = [pair for pair in pairs if all(len(name) > 1 and set(name) <= _get_han_set() for name in pair[:2])]
    return {
        kind: [rng.choice(templates).format(*pair[:2]) for pair in rng.choices(pairs, [p[2] for p in pairs], k=count)]
        for kind, templates in SINGER_TEMPLATES.items()
    }


def generate_mistyped_titles(titles: Sequence[Fact], rng: random.Random) -> tuple[list[Example], list[Fact]]:
    """Return clearly worded requests for ``titles``, and facts that list each title under another type only."""
    examples, facts = [], []
    for (label, raw_type), templates in CLEAR_TEMPLATES.items():
        other_types = [other for _, other in CLEAR_TEMPLATES if other != raw_type]
        for title in (title for title in titles if title.type == raw_type):
            examples.append(Example(rng.choice(templates).format(title.name), label))
            facts.append(Fact(title.name, rng.choice(other_types)))
    return examples, facts


def generate_extra_types(titles: Sequence[Fact], rng: random.Random) -> list[Fact]:
    """Return a fact for each of ``titles`` with the type of a title in another domain."""
    canonical_types = {"tv_series": "film", "poem_title": "verse"}
    own_types = [canonical_types.get(title.type, title.type) for title in titles]
    other_types = {own: sorted(set(own_types) - {own}) for own in set(own_types)}
    return [Fact(title.name, rng.choice(other_types[own])) for title, own in zip(titles, own_types, strict=True)]


def select_short_requests(examples: Sequence[Example]) -> list[Example]:
    """Return the ``examples`` that are short enough to be a song's title, and are not requests for music."""
    return [row for row in examples if 2 <= len(row.text) <= MAX_REQUEST_TITLE_LENGTH and row.label != "music"]


def sample_few_shot(examples: Sequence[Example], shot_count: int, rng: random.Random) -> list[Example]:
    """Return up to ``shot_count`` of ``examples`` for each label."""
    shuffled, labels = rng.sample(examples, len(examples)), sorted({str(row.label) for row in examples})
    return [row for label in labels for row in [row for row in shuffled if row.label == label][:shot_count]]


def read_titles(split: str) -> list[Fact]:
    """Return the additions of data/new_titles for ``split``."""
    lines = (DATA_DIR / "new_titles" / split / "additions.tsv").read_text("utf-8").splitlines()[1:]
    return [Fact(name, raw_type) for name, raw_type in (line.split("\t") for line in lines)]


def read_song_names() -> list[str]:
    """Return the 88,000 titles of a real music catalogue, many of which are everyday phrases."""
    [path] = (SHARED_DIR / "sources").rglob("music163_songs.csv")
    return [name for line in path.read_text("utf-8").splitlines() if (name := line.partition(",")[2].strip())]


@cache
def _get_han_set() -> frozenset[str]:
    return frozenset(map(chr, range(0x4E00, 0xA000)))
