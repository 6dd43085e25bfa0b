import json
import os

import pytest
import yaml

from kbgate.errors import KbgateError
from kbgate.files.corpus import Example
from kbgate.kb.facts import Fact
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
from kbgate.pipelines.audit import audit
from kbgate.pipelines.exporting import export_names, snapshot
from kbgate.pipelines.importing import import_names, import_redirects
from tests.kb.helpers import apply_edit, link_names, make_kb, make_song_facts

SPECIAL_CHARACTER_FACTS = [
    Fact("007", "film", ("1.10", "no")),
    Fact("'=quoted", "song"),
    Fact('-夜航, "Live"', "song", ("+1",)),
    Fact("=1+1", "song"),
    Fact("林小满", "song", ("@小满",)),
]


def write_file(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def test_import_detects_change_with_same_size_and_mtime(tmp_path):
    kb, file = make_kb(tmp_path), write_file(tmp_path / "songs.txt", "纸月亮\n")
    import_names(file, kb, type="song")
    mtimes = {path: path.stat().st_mtime_ns for path in (file, kb.path)}
    write_file(file, "雾港信\n")
    os.utime(file, ns=(mtimes[file],) * 2)
    import_names(file, kb, type="song", index=False)
    os.utime(kb.path, ns=(mtimes[kb.path],) * 2)
    assert link_names(kb, "纸月亮雾港信") == ["雾港信"]


def test_blank_entries_are_skipped_and_counted(tmp_path):
    file = write_file(tmp_path / "songs.txt", "纸月亮\n\n\u3000\n\u200b\n\u00ad\n山海\n")
    report = import_names(file, tmp_path / "kb", type="song").report
    assert (report.facts_read, report.facts_kept, report.skipped) == (6, 2, {"blank name": 4})


@pytest.mark.parametrize(
    ("name", "raw_type", "cause"),
    [
        ("other/titles-0411.txt", "song", "was imported from"),
        ("titles-0411.txt", "film", "a different --type"),
        ("titles-0412.txt", "song", "only in its digits"),
    ],
)
def test_import_rejects_ambiguous_default_source_name(tmp_path, name, raw_type, cause):
    kb = make_kb(tmp_path)
    import_names(write_file(tmp_path / "titles-0411.txt", "纸月亮\n"), kb, type="song")
    file = write_file(tmp_path / name, "山海\n")
    with pytest.raises(
        KbgateError, match=rf"{cause}.*replace.*--source titles-0411.txt.*separate source, pass --source"
    ):
        import_names(file, kb, type=raw_type)
    import_names(file, kb, type=raw_type, source="new")
    assert link_names(kb, "纸月亮山海") == ["纸月亮", "山海"]


def test_redirect_files_with_same_name_and_different_types_coexist(tmp_path):
    kb = make_kb(tmp_path)
    import_redirects(write_file(tmp_path / "a" / "rules.csv", "type,domain\nsong,music\n"), kb)
    import_redirects(write_file(tmp_path / "b" / "rules.csv", "type,domain\nfilm,video\n"), kb)
    import_redirects(write_file(tmp_path / "b" / "rules.csv", "type,domain\nfilm,cinema\n"), kb)
    assert list(kb.get_domain_displays()) == ["cinema", "music"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "yml"])
def test_export_round_trips_through_import(tmp_path, suffix):
    output = tmp_path / f"names.{suffix}"
    assert export_names(make_kb(tmp_path, SPECIAL_CHARACTER_FACTS), output) == 5
    import_names(output, tmp_path / "copy")
    # A Rasa lookup table also lists aliases, which are therefore reimported as names too.
    alias_facts = [
        Fact(alias, fact.type) for fact in SPECIAL_CHARACTER_FACTS for alias in fact.aliases if suffix == "yml"
    ]
    assert sorted(KnowledgeBase.open(tmp_path / "copy").iter_facts()) == sorted(SPECIAL_CHARACTER_FACTS + alias_facts)
    if suffix == "csv":
        assert "\n'=1+1,song" in output.read_text("utf-8")


def test_spacy_and_rasa_exports_omit_blocked_names(tmp_path):
    kb = make_kb(tmp_path, [Fact("林小满", "singer", ("小满",)), Fact("今天", "song", ("今日之歌",))])
    apply_edit(kb, "block", ["今天"])
    export_names(kb, tmp_path / "patterns.jsonl", format="spacy")
    assert list(map(json.loads, (tmp_path / "patterns.jsonl").read_text("utf-8").splitlines())) == [
        {"label": "singer", "pattern": "林小满", "id": "林小满"},
        {"label": "singer", "pattern": "小满", "id": "林小满"},
        {"label": "song", "pattern": "今日之歌", "id": "今日之歌"},
    ]
    export_names(kb, tmp_path / "nlu.yml", type="singer")
    assert yaml.safe_load((tmp_path / "nlu.yml").read_bytes())["nlu"] == [
        {"lookup": "singer", "examples": "- 林小满\n- 小满\n"},
        {"synonym": "林小满", "examples": "- 小满\n"},
    ]


def test_export_and_snapshot_require_overwrite_and_protect_input(tmp_path):
    kb, existing = make_kb(tmp_path, make_song_facts("山海")), write_file(tmp_path / "existing.csv", "mine")
    for export in export_names, snapshot:
        with pytest.raises(KbgateError, match="--overwrite"):
            export(kb, existing)
    with pytest.raises(KbgateError, match="replace the input"):
        snapshot(kb, kb.path, overwrite=True)
    assert existing.read_text() == "mine"


@pytest.mark.parametrize("music_label", ["song", "play_music"])
def test_audit_ranks_misleading_name_first(music_label):
    linker = Linker(None).with_names(make_song_facts("今天", "纸月亮", "雾港来信", "山海"))
    rows = [("今天天气", "weather")] * 3 + [
        ("今天放纸月亮", music_label),
        ("放紙月亮", music_label),
        ("放雾港来信", music_label),
    ] * 2
    rows += [("明天下雨吗", "weather")] * 6 + [("放山海", music_label)] * 6
    examples = [Example(*row) for row in rows]
    top_audit = audit(examples, linker)[0]
    assert (top_audit.name, top_audit.fires, top_audit.helps, top_audit.misleads, top_audit.example) == (
        "今天",
        5,
        2,
        3,
        "今天天气",
    )
    unlabelled = audit([Example(text, None) for text, _ in rows], linker)
    assert [(entry.name, entry.fires) for entry in unlabelled] == [
        ("山海", 6),
        ("今天", 5),
        ("纸月亮", 4),
        ("雾港来信", 2),
    ]
