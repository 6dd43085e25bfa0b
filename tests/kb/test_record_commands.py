"""Records with IDs and details, through the commands and files."""

import json

import pytest
from typer.testing import CliRunner

from kbgate.cli.app import app
from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.kb.facts import Fact
from kbgate.kb.store import KnowledgeBase
from kbgate.pipelines.exporting import export_names
from kbgate.pipelines.importing import import_names
from tests.kb.helpers import apply_edit, copy_format_1_kb, import_facts, make_kb

CATALOG_CSV = (
    "id,name,type,aliases,artists,plays,year,email\n"
    "1,纸月亮,song,月亮歌,林小满|周远,900,2003,a@example.com\n"
    "2,纸月亮,song,,周远,3,,b@example.com\n"
)
FACTS = [
    Fact("纸月亮", "song", ["月亮歌"], "1", 900, ["林小满", "周远"], {"year": "2003"}),
    Fact("纸月亮", "song", [], "2", 3, ["周远"]),
]


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "songs.csv").write_text(CATALOG_CSV, "utf-8")

    def invoke_command(line):
        result = CliRunner().invoke(app, ["kb", *line.split(), "--kb", "kb.sqlite"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke_command


def read_facts():
    return list(KnowledgeBase.open("kb.sqlite").iter_facts())


@pytest.mark.parametrize("command", ["import songs.csv", "add --from songs.csv", "add --from songs.csv --type song"])
def test_import_and_add_store_every_record_column_and_no_other(run_command, tmp_path, command):
    run_command(f"{command} --attribute-column year")
    assert read_facts() == FACTS
    assert b"example.com" not in (tmp_path / "kb.sqlite").read_bytes()


def test_lookup_diff_remove_and_rollback_show_records(run_command, tmp_path, caplog):
    run_command("import songs.csv --attribute-column year")
    header, first_row, _ = map(str.split, run_command("lookup 纸月亮").splitlines())
    assert (header[6:], first_row[6:]) == (
        ["id", "popularity", "related", "attributes"],
        ["1", "900", "林小满,", "周远", "year=2003"],
    )
    assert "Records with changed details: 1." in run_command("import songs.csv")
    assert "no record has 'year' any more" in caplog.text
    assert run_command("diff").splitlines()[0] == (
        "-\tdetail\t纸月亮\tsong\tsongs.csv\tid: 1\tpopularity: 900\trelated: 林小满, 周远\tattributes: year=2003"
    )
    run_command("rollback")
    assert run_command("remove --id 1").startswith("Removed 纸月亮.")
    assert [entry["status"] for entry in json.loads(run_command("lookup 纸月亮 --json"))] == ["removed", "linked"]
    assert read_facts() == FACTS[1:]


def test_add_takes_details_as_options(run_command):
    run_command("add 纸月亮 --type song --alias 月亮歌 --id 1 --popularity 900 --related 林小满 --related 周远")
    run_command("add 纸月亮 --type song --id 1 --attribute year=2003")
    assert read_facts() == FACTS[:1]
    for arguments, message in {
        "山海 雾港 --type song --id 5": "--id requires one NAME",
        "山海 --type song --attribute year": "KEY=VALUE",
        "山海 --type song --popularity -1": "non-negative number, got -1",
        "山海": "Pass --type",
    }.items():
        with pytest.raises(KbgateError, match=message):
            run_command(f"add {arguments}")


def test_format_1_source_gains_roles_only_by_option(run_command, tmp_path, caplog):
    copy_format_1_kb(tmp_path)
    caplog.set_level("INFO", "kbgate")
    for _ in range(2):
        run_command("import songs.csv --source songs.csv --allow-shrink")
        assert read_facts()[-1] == Fact("纸月亮", "song", ["月亮歌"])
    assert "--id-column id --popularity-column plays --related-column artists" in caplog.text
    run_command("import songs.csv --id-column id")
    assert read_facts()[-2:] == [Fact("纸月亮", "song", ["月亮歌"], "1"), Fact("纸月亮", "song", [], "2")]


def test_format_1_manual_source_gains_roles_only_by_option(run_command, tmp_path):
    kb = copy_format_1_kb(tmp_path)
    run_command("add 山海 --type song")
    run_command("add --from songs.csv")
    assert [(entry.id, entry.related) for entry in kb.lookup("月亮歌")] == [(None, ())]
    run_command("add --from songs.csv --id-column id")
    assert {entry.id for entry in kb.lookup("月亮歌")} == {None, "1"}


def test_export_of_sources_that_share_an_id_warns(tmp_path, caplog):
    import_facts(kb := make_kb(tmp_path, FACTS), FACTS[1:], "copy")
    export_names(kb, tmp_path / "equal.csv")
    import_facts(kb, [Fact("山海", "song", id="1")], "chart")
    export_names(kb, tmp_path / "chart.csv", source="chart")
    assert "--source" not in caplog.text
    assert export_names(kb, tmp_path / "all.csv") == 3
    assert "ID '1' of type song" in caplog.text


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
def test_export_of_records_round_trips_through_import(tmp_path, suffix):
    facts = [Fact("=山海", "film", ["a|b", "山、海"], "007", 0.25, ["AC|DC"], {"year": "-1"}, "shan hai"), *FACTS]
    export_names(make_kb(tmp_path, facts), output := tmp_path / f"names.{suffix}")
    options = TableOptions(attribute_columns=["attributes" if suffix == "jsonl" else "year"])
    import_names(output, tmp_path / "copy", options=options)
    assert list(KnowledgeBase.open(tmp_path / "copy").iter_facts()) == facts


def test_export_keeps_id_of_record_whose_name_is_blocked(tmp_path):
    apply_edit(kb := make_kb(tmp_path, FACTS), "block", ["纸月亮"])
    export_names(kb, output := tmp_path / "patterns.jsonl", format="spacy")
    assert json.loads(output.read_bytes()) == {"label": "song", "pattern": "月亮歌", "id": "1"}
