"""The tutorial runs once. Every other page runs on a copy of its output, plus the files that the page assumes."""

import contextlib
import shutil
from pathlib import Path

import pytest

from tests.docs.page_runner import PageRunner
from tests.docs.pages import get_page_path, parse_blocks
from tests.sources.conftest import isolated_environment  # noqa: F401
from tests.sources.mock_site import MockSite
from tests.sources.test_cnprobase import CONCEPT_PATH, SEGMENT_PATH

SINGER = "李娜（歌手）"
WEB_PAGES = {
    "/songs.txt": "橘子汽水\n北纬情书\n",
    "/menu": '<ul><li class="dish">麻婆豆腐</li><li class="dish">糖醋排骨</li></ul>',
    SEGMENT_PATH: {"cuts": ["打球", "的", "李娜"], "entities": [[[3, 5], SINGER]]},
    CONCEPT_PATH: {"status": "ok", "ret": [["歌手", 40]]},
}
FILES = {
    "songs.txt": "雨巷吉他\n萤火车站\n",
    "catalogue.csv": "name,type,aliases\n白鸽广场,song,白鸽\n山海,song,\n山海,film,\n",
    "words.txt": "地三鲜 120\n可乐鸡翅 95\n",
    "log.csv": "id,text\n007,放小满的纸月亮\n",
    "baike_triples.txt": "沙漏恋曲\tBaiduTAG\t歌曲\n",
    "m2e.txt": "沙漏\t沙漏恋曲\n",
}


@pytest.fixture(scope="package")
def site():
    with MockSite() as server:
        server.pages = WEB_PAGES
        yield server


@pytest.fixture(scope="package")
def working_directory(tmp_path_factory):
    """The same directory for all pages, because a model stores the path of its knowledge base."""
    return tmp_path_factory.mktemp("docs")


@pytest.fixture(scope="package")
def tutorial(working_directory, site):
    with contextlib.chdir(working_directory), PageRunner(site) as runner:
        runner.run_page(get_page_path("tutorial"))
    return runner


@pytest.fixture(scope="package")
def tutorial_snapshot(tutorial, working_directory, tmp_path_factory):
    return shutil.copytree(working_directory, tmp_path_factory.mktemp("snapshot"), dirs_exist_ok=True)


@pytest.fixture
def runner(tutorial_snapshot, working_directory, site):
    shutil.rmtree(working_directory)
    shutil.copytree(tutorial_snapshot, working_directory)
    with contextlib.chdir(working_directory), PageRunner(site) as runner:
        Path("report.html").unlink()
        shutil.copy("test.csv", "dev.csv")
        for name, text in FILES.items():
            Path(name).write_text(text, "utf-8")
        runner.write_file(
            next(block for block in parse_blocks(get_page_path("sources")) if block.file_name == "sources.toml")
        )
        yield runner
