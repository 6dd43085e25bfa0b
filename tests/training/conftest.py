import pytest

from kbgate.files.corpus import Example
from kbgate.files.joint_corpus import Cell
from tests import tiny
from tests.model.trained import trained  # noqa: F401

QUESTION_WORDS = ("吗", "怎么", "多少", "如何", "不", "how", "what", "will", "is it", "か", "は")


def build_act_examples(language):
    """Return questions and requests whose texts differ from the topic cell's."""
    texts = [f"{example.text} {index}" for index, example in enumerate(tiny.build_examples(language))]
    return [Example(text, "ask" if any(word in text for word in QUESTION_WORDS) else "tell") for text in texts]


@pytest.fixture(scope="session")
def cells():
    """The task "topic" in three languages, and "act" in two."""
    topics = [Cell(language, "topic", tiny.build_examples(language)) for language in ("en", "ja", "zh")]
    return topics + [Cell(language, "act", build_act_examples(language)) for language in ("en", "zh")]


@pytest.fixture(scope="session")
def grid_directory(cells, tmp_path_factory):
    directory = tmp_path_factory.mktemp("grid")
    for cell in cells:
        tiny.write_corpus(directory / cell.language / cell.task / "train.csv", cell.train)
    return directory
