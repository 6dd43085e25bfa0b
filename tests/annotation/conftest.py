import json

import pytest

from kbgate.pipelines.importing import import_names, import_redirects
from kbgate.pipelines.train import train
from kbgate.training.settings import Settings

NAMES = """\
name,type,aliases
纸月亮,song,Paper Moon
纸月亮,film,
林小满,singer,小满
雾港来信,novel,
"say ""hi"" \\ there",song,
"""
REDIRECTS = "type,domain\nsong,music\nsinger,music\nfilm,video\nnovel,novel\n"


@pytest.fixture
def kb(tmp_path):
    path = tmp_path / "kb.sqlite"
    (tmp_path / "names.csv").write_text(NAMES, "utf-8")
    (tmp_path / "redirects.csv").write_text(REDIRECTS, "utf-8")
    import_names(tmp_path / "names.csv", path)
    import_redirects(tmp_path / "redirects.csv", path)
    return path


@pytest.fixture
def model(kb, tmp_path):
    corpus = "".join(f"播放纸月亮第{number}首,music\n明天{number}点天气怎么样,weather\n" for number in range(12))
    (tmp_path / "train.csv").write_text("text,label\n" + corpus, "utf-8")
    train([tmp_path / "train.csv"], tmp_path / "model", kb=kb, settings=Settings(preset="fast"))
    return tmp_path / "model"


@pytest.fixture
def write_log(tmp_path):
    """A function that writes a JSON Lines log with ``row_count`` rows."""

    def write_rows(row_count):
        texts = ["放林小满的纸月亮", "今天天气", "看雾港来信", "play paper moon"]
        rows = ({"id": index, "text": f"{texts[index % 4]} {index}"} for index in range(row_count))
        path = tmp_path / "log.jsonl"
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
        return path

    return write_rows
