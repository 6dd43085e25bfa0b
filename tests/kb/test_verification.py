import random
import sqlite3
from contextlib import closing

import pytest

from kbgate.errors import KbgateError
from kbgate.kb import schema
from kbgate.kb.facts import Fact
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.index_cache import get_index_path, read_index
from kbgate.linking.linker import Linker
from kbgate.pipelines.exporting import snapshot
from tests.kb.helpers import apply_edit, import_facts, link_names, make_kb, make_numbered_facts, set_redirects

FACTS = [
    fact._replace(id=str(index), popularity=index, related=("林小满",), attributes={"year": "2003"})
    for index, fact in enumerate(make_numbered_facts(150))
]
TEXT = "，".join(["林小满", *(fact.name for fact in FACTS)])
PAGE_SIZE = 4096


@pytest.fixture
def kb(tmp_path):
    """A knowledge base with history, and with rows in every table."""
    kb = make_kb(tmp_path, FACTS[:140])
    set_redirects(kb, song="music", singer="music")
    import_facts(kb, [Fact("林小满 (歌手)", "singer", ["小满"])], "singers")
    import_facts(kb, FACTS[5:])
    apply_edit(kb, "roll_back")
    with kb.change("curate") as change:
        change.block(["曲7号"])
        change.remove(["曲8号"])
        change.remove_ids(["9"])
        change.set_setting("note", "text")
    return kb


def flip_bit(path, content, rng):
    # Most pages are largely empty, and a flip in their free space tests nothing.
    position = rng.choice([position for position in rng.choices(range(len(content)), k=200) if content[position]])
    damaged = bytearray(content)
    damaged[position] ^= 1 << rng.randrange(8)
    path.write_bytes(damaged)


def read_content(path):
    """Return the links and facts, and every stored row."""
    get_index_path(path).unlink(missing_ok=True)
    kb = KnowledgeBase.open(path)
    with kb.open_view() as view:
        tables = [view.connection.execute(table.select()).all() for table in schema.metadata.tables.values()]
    return Linker(kb).link(TEXT), list(kb.iter_facts()), tables


def test_bit_flip_in_kb_is_reported_or_changes_nothing(kb):
    content, expected, rng = kb.path.read_bytes(), read_content(kb.path), random.Random(0)
    reported_count = 0
    for _ in range(120):
        flip_bit(kb.path, content, rng)
        try:
            KnowledgeBase.open(kb.path).verify()
        except KbgateError:
            reported_count += 1
        else:
            assert read_content(kb.path) == expected
    assert reported_count > 60


def test_bit_flip_in_index_is_detected_and_changes_no_link(kb):
    expected, path, rng = Linker(kb).link(TEXT), get_index_path(kb.path), random.Random(0)
    content = path.read_bytes()
    for trial in range(200):
        flip_bit(path, content, rng)
        assert read_index(path) is None
        if trial % 40 == 0:
            assert Linker(kb).link(TEXT) == expected


def test_later_change_does_not_hide_damage(kb):
    with closing(sqlite3.connect(kb.path)) as connection, connection:
        connection.execute("UPDATE redirects SET domain = 'musik' WHERE type = 'song'")
    set_redirects(kb, "other", film="video")
    with pytest.raises(KbgateError, match="checksum mismatch in the table redirects"):
        kb.verify()


@pytest.mark.parametrize("damage", ["zeroed page", "changed name"])
def test_snapshot_of_corrupt_kb_leaves_backup_unchanged(kb, tmp_path, damage):
    backup = snapshot(kb, tmp_path / "backup" / "kb.sqlite").path
    files = {path: path.read_bytes() for path in backup.parent.iterdir()}
    content = kb.path.read_bytes()
    if damage == "zeroed page":
        kb.path.write_bytes(content[:-PAGE_SIZE] + bytes(PAGE_SIZE))
    else:
        kb.path.write_bytes(content.replace("曲77号".encode(), "曲77號".encode()))
    with pytest.raises(KbgateError, match=f"^{kb.path} is corrupt.*Nothing was written"):
        snapshot(kb, backup, overwrite_unrelated=True)
    assert {path: path.read_bytes() for path in backup.parent.iterdir()} == files


def test_snapshot_replaces_other_file_only_with_overwrite_unrelated(kb, tmp_path):
    other = make_kb(tmp_path / "other", [Fact("山海", "film")])
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path in other.path, notes:
        content = path.read_bytes()
        with pytest.raises(KbgateError, match="--overwrite-unrelated"):
            snapshot(kb, path, overwrite=True)
        assert path.read_bytes() == content
    snapshot(kb, other.path, overwrite_unrelated=True)
    apply_edit(kb, "add", [Fact("雾港", "song")])
    assert link_names(snapshot(kb, other.path, overwrite=True), "山海雾港") == ["雾港"]
