import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate.errors import KbgateError
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.index_cache import get_index_path, read_index, read_index_metadata
from kbgate.linking.linker import Linker
from kbgate.pipelines.exporting import snapshot
from tests.kb.helpers import (
    apply_edit,
    import_facts,
    link_names,
    make_kb,
    make_numbered_facts,
    make_song_facts,
    set_redirects,
)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: b"",
        lambda data: data[:400] + bytes(len(data) - 400),
    ],
)
def test_corrupt_index_is_recompiled(tmp_path, corrupt):
    kb = make_kb(tmp_path, make_song_facts("纸月亮", "山海"))
    expected, path = Linker(kb).link("山海纸月亮"), get_index_path(kb.path)
    path.write_bytes(corrupt(path.read_bytes()))
    assert read_index(path) is None
    assert Linker(kb).link("山海纸月亮") == expected
    assert read_index(path) is not None


@pytest.fixture(scope="module")
def cached_index_path(tmp_path_factory):
    kb = make_kb(tmp_path_factory.mktemp("index"), make_song_facts("ab", "bc"))
    Linker(kb)
    return get_index_path(kb.path)


@given(st.integers(0, 400) | st.integers(0), st.binary(max_size=8), st.integers(0, 8))
def test_read_index_returns_none_or_original_for_modified_bytes(cached_index_path, position, inserted, deleted_count):
    data, modified_path = cached_index_path.read_bytes(), cached_index_path.with_name("modified_path")
    position %= len(data)
    modified_path.write_bytes(data[:position] + inserted + data[position + deleted_count :])
    if index := read_index(modified_path):
        assert index.metadata == read_index_metadata(cached_index_path)
        assert index.name_index.automaton.find_keys("abc").tolist() == [[0, 1], [2, 3], [0, 1]]


def test_index_is_invalidated_when_kb_is_recreated(tmp_path):
    kb = make_kb(tmp_path, make_song_facts("纸月亮"))
    Linker(kb)
    kb.path.unlink()
    rebuilt_kb = make_kb(tmp_path, make_song_facts("雾港信"))
    assert link_names(rebuilt_kb, "纸月亮雾港信") == ["雾港信"]


def test_small_changes_do_not_recompile_index(tmp_path):
    kb = make_kb(tmp_path, make_numbered_facts(1000))
    linker = Linker(kb)
    for index in range(60):  # more versions than the history retains
        apply_edit(kb, "add", make_song_facts(f"新{index}歌"))
    apply_edit(kb, "remove", ["曲5号"])
    set_redirects(kb, song="music")
    assert link_names(kb, "新0歌新59歌曲5号曲6号") == ["新0歌", "新59歌", "曲6号"]
    assert read_index_metadata(get_index_path(kb.path)).version == 1
    get_index_path(kb.path).unlink()
    assert [mention.domains for mention in linker.refreshed().link("新0歌曲5号")] == [("music",)]
    assert not get_index_path(kb.path).exists()


def test_large_change_recompiles_index(tmp_path):
    kb = make_kb(tmp_path, make_numbered_facts(100))
    Linker(kb)
    import_facts(kb, make_numbered_facts(10_050, "片"), "more")
    assert link_names(kb, "片10049号曲1号") == ["片10049号", "曲1号"]
    assert read_index_metadata(get_index_path(kb.path)).version == 2


def test_linker_keeps_its_version_until_refreshed(tmp_path):
    kb = make_kb(tmp_path, make_song_facts("山海"))
    linker = Linker(kb)
    assert linker.refreshed() is linker
    apply_edit(kb, "add", make_song_facts("纸月亮"))
    refreshed_linker = linker.refreshed()
    assert (linker.version, linker.link("纸月亮")) == (1, [])
    assert (refreshed_linker.version, len(refreshed_linker.link("纸月亮"))) == (2, 1)
    assert link_names(kb.at(1), "山海纸月亮") == ["山海"]
    assert read_index_metadata(get_index_path(kb.path)).version == 2


@pytest.mark.parametrize("other_name_count", [0, 100])
def test_uncommitted_change_is_visible_only_to_pending_linker(tmp_path, other_name_count):
    kb = make_kb(tmp_path, make_song_facts("山海") + make_numbered_facts(other_name_count))
    with pytest.raises(KbgateError, match="aborted"), kb.change("try") as change:
        change.replace_source("list", make_song_facts("纸月亮") + make_numbered_facts(other_name_count), origin="test")
        assert link_names(kb, "山海纸月亮") == ["山海"]
        assert [mention.text for mention in Linker.pending(change).link("山海纸月亮")] == ["纸月亮"]
        raise KbgateError("aborted")
    assert (kb.version, link_names(kb, "山海纸月亮")) == (1, ["山海"])


def test_refreshed_detects_replaced_file_or_symlink(tmp_path):
    first_kb, second_kb = (
        make_kb(tmp_path / "a", make_song_facts("山海")),
        make_kb(tmp_path / "b", make_song_facts("纸月亮")),
    )
    symlink_path = tmp_path / "symlink_path"
    symlink_path.symlink_to(snapshot(first_kb, tmp_path / "one").path)
    linker = Linker(KnowledgeBase.open(symlink_path))
    symlink_path.unlink()
    with pytest.raises(KbgateError, match="no knowledge base"):
        linker.refreshed()
    symlink_path.symlink_to(snapshot(second_kb, tmp_path / "two").path)
    linker = linker.refreshed()
    assert [mention.text for mention in linker.link("山海纸月亮")] == ["纸月亮"]
    snapshot(first_kb, tmp_path / "two", overwrite=True, overwrite_unrelated=True)
    assert [mention.text for mention in linker.refreshed().link("山海纸月亮")] == ["山海"]


READ_ONLY_SCRIPT = """
import os, sys
import filelock, encodings.utf_32_le, sqlalchemy.dialects.sqlite, urllib.request  # may be unreadable after setuid
from kbgate.errors import KbgateError
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
if os.getuid() == 0:  # root ignores file permissions
    os.setuid(65534)
for path in sys.argv[1:]:
    kb = KnowledgeBase.open(path)
    print(len(Linker(kb).link("paper moon")), kb.sample_names(1, 0))
    try:
        with kb.change("block") as change:
            change.block(["paper moon"])
    except KbgateError:
        print("rejected")
"""


def test_snapshot_and_copy_without_index_link_in_read_only_directory(tmp_path):
    kb = make_kb(tmp_path, make_song_facts("paper moon"))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        paths = [snapshot(kb, directory / "snapshot").path, shutil.copy(kb.path, directory / "copy")]
        for path in directory.iterdir():
            path.chmod(0o444)
        directory.chmod(0o555)
        result = subprocess.run(
            [sys.executable, "-c", READ_ONLY_SCRIPT, *paths], capture_output=True, text=True, check=False
        )
        directory.chmod(0o755)
    assert result.stdout == "1 {'song': ['paper moon']}\nrejected\n" * 2, result.stderr
    assert result.stderr.count("Cannot save the index") == 1
    assert f"{os.sep}copy.index" in result.stderr
