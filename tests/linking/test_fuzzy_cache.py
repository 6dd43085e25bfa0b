import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kbgate.kb.facts import Fact
from kbgate.linking.fuzzy.cache import get_fuzzy_index_path, read_fuzzy_index, read_fuzzy_metadata
from kbgate.linking.linker import Linker
from kbgate.pipelines.changes import open_indexed_change
from kbgate.pipelines.exporting import snapshot
from tests.kb.helpers import (
    apply_edit,
    copy_format_1_kb,
    import_facts,
    make_kb,
    make_numbered_facts,
    make_song_facts,
    set_redirects,
)

TEXT = "雾港来心，coper moon，旧成夜雨"


@pytest.fixture
def kb(tmp_path):
    """A KB with a cached fuzzy index, and enough names that a small edit becomes an overlay."""
    kb = make_kb(tmp_path, [*make_song_facts("雾港来信", "Copper Moon (Live)"), *make_numbered_facts(100)])
    Linker(kb).load_fuzzy_index()
    return kb


def link_entities(linker, text=TEXT):
    return [name for mention in linker.link(text, fuzzy=True) for name in mention.entities]


def get_cached_version(kb):
    return read_fuzzy_metadata(get_fuzzy_index_path(kb.path)).version


def test_added_name_matches_without_recompiling(kb):
    old_linker = Linker(kb)
    old_linker.load_fuzzy_index()
    import_facts(kb, make_song_facts("旧城夜雨"), "new")
    for linker in Linker(kb), old_linker.refreshed():
        assert link_entities(linker) == ["雾港来信", "Copper Moon (Live)", "旧城夜雨"]
    assert link_entities(old_linker) == ["雾港来信", "Copper Moon (Live)"]
    assert get_cached_version(kb) == 1


@pytest.mark.parametrize("method", ["block", "remove"])
def test_blocked_or_removed_name_never_matches(kb, method):
    apply_edit(kb, method, ["雾港来信", "Copper Moon (Live)"])
    assert link_entities(Linker(kb)) == []
    assert Linker(kb).find_near_keys(["雾港来心", "coper moon"]) == [[], []]


def test_blocked_request_name_never_matches(kb):
    apply_edit(kb, "block", ["旧城夜雨"])
    assert link_entities(Linker(kb).with_names(make_song_facts("旧城夜雨")), "旧成夜雨") == []


def test_type_without_redirect_never_matches(kb):
    import_facts(kb, [Fact("旧城夜雨", "film")], "films")
    set_redirects(kb, film="video")
    assert link_entities(Linker(kb)) == ["旧城夜雨"]


def test_request_name_joins_a_stored_name(kb):
    [stored], [joined] = (
        linker.link("雾港来心", fuzzy=True)
        for linker in (Linker(kb), Linker(kb).with_names([Fact("雾港来信", "song")]))
    )
    assert (joined.entities, joined.sources, joined.score) == (("雾港来信",), ("list", "request"), stored.score)


def test_changed_reading_replaces_the_indexed_one(kb):
    import_facts(kb, [Fact("月見里", "song", reading="やまなし")], "new")
    get_fuzzy_index_path(kb.path).unlink()
    assert link_entities(Linker(kb), "やまなしをかけて") == ["月見里"]
    import_facts(kb, [Fact("月見里", "song", reading="すだち")], "new")
    assert link_entities(Linker(kb), "やまなしをかけて") == []
    assert link_entities(Linker(kb), "すだちをかけて") == ["月見里"]


def test_pending_change_matches_and_leaves_the_cache(kb):
    with kb.change("replace", dry_run=True) as change:
        change.replace_source("new", [*make_song_facts("旧城夜雨"), *make_numbered_facts(99, "歌")], origin="test")
        assert link_entities(Linker.pending(change))[-1] == "旧城夜雨"
    assert get_cached_version(kb) == 1


def test_index_loads_after_the_file_is_deleted(kb):
    linker = Linker(kb)
    for path in kb.path.parent.iterdir():
        path.unlink()
    assert link_entities(linker) == ["雾港来信", "Copper Moon (Live)"]
    assert list(kb.path.parent.iterdir()) == []


def test_large_change_recompiles_only_an_existing_cache(kb):
    for source, is_cached in (("second", True), ("third", False)):
        with open_indexed_change(kb, "import") as change:
            change.replace_source(source, make_numbered_facts(99, source), origin="test")
        assert get_fuzzy_index_path(kb.path).exists() == is_cached
        if is_cached:
            assert get_cached_version(kb) == 2
            get_fuzzy_index_path(kb.path).unlink()


def test_corrupt_cache_is_recompiled(kb):
    path = get_fuzzy_index_path(kb.path)
    original = path.read_bytes()
    for position in (0, 40, *random.Random(0).sample(range(len(original)), 10)):
        path.write_bytes(original[:position] + bytes([original[position] ^ 1]) + original[position + 1 :])
        assert read_fuzzy_index(path) is None
    assert link_entities(Linker(kb)) == ["雾港来信", "Copper Moon (Live)"]
    assert path.read_bytes() == original


def test_format_1_kb_matches_by_sound(tmp_path):
    linker = Linker(copy_format_1_kb(tmp_path)).with_names(make_song_facts("Nora's Lantern", "远航2号线"))
    assert link_entities(linker, "源航2号线, nora's lantren") == ["远航2号线", "Nora's Lantern"]


def test_threads_share_one_lazily_loaded_index(kb):
    linker = Linker(kb)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(link_entities, [linker] * 8)) == [["雾港来信", "Copper Moon (Live)"]] * 8


def test_snapshot_ships_the_index_and_neither_mode_imports_pypinyin(kb, tmp_path):
    copy = snapshot(kb, tmp_path / "deployed.sqlite")
    get_fuzzy_index_path(kb.path).unlink()
    script = """
import sys
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
linker = Linker(KnowledgeBase.open(sys.argv[1]))
linker.link("\\u96fe\\u6e2f")
assert not {"pypinyin", "rapidfuzz", "jellyfish", "fugashi"} & set(sys.modules)
assert linker.link("\\u96fe\\u6e2f\\u6765\\u5fc3", fuzzy=True)[0].match == "phonetic"
assert "pypinyin" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, copy.path], check=True)
