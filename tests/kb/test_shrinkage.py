import pytest

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb.shrinkage import ShrinkError
from kbgate.pipelines.importing import import_redirects
from tests.kb.helpers import import_facts, link_names, make_kb, make_numbered_facts

SONGS = make_numbered_facts(1000)
FILMS = make_numbered_facts(30, "片", "film")
CATALOG = [fact._replace(aliases=(f"别名{index}",), id=str(index)) for index, fact in enumerate(SONGS[:20])]
CASES = {
    "truncated": (SONGS, SONGS[:899], "101 of 1,000 names of type song"),
    "tenth removed": (SONGS, SONGS[:900], None),
    "names became IDs": (SONGS, [Fact(str(10_000 + index), "song") for index in range(1000)], "1,000 of 1,000 names"),
    "small list replaced": (SONGS[:3], SONGS[3:6], "3 of 3 names of type song"),
    "two names emptied": (SONGS[:2], [], "2 of 2 names of type song"),
    "half of small list removed": (SONGS[:60], SONGS[:30], None),
    "rare type lost": ([*SONGS, FILMS[0]], SONGS, None),
    "type lost": (SONGS + FILMS, SONGS, "30 of 30 names of type film"),
    "aliases lost": (CATALOG, [fact._replace(aliases=()) for fact in CATALOG], "20 of 20 aliases of type song"),
    "IDs lost": (CATALOG, [fact._replace(id=None) for fact in CATALOG], "20 of 20 IDs of type song"),
    "IDs renumbered": (CATALOG, [fact._replace(id=f"x{fact.id}") for fact in CATALOG], "20 of 20 IDs of type song"),
    "IDs gained": (SONGS[:20], CATALOG, None),
    "respelled": (SONGS[:20], [fact._replace(name=fact.name.replace("号", "號")) for fact in SONGS[:20]], None),
}


@pytest.mark.parametrize(("old", "new", "loss"), CASES.values(), ids=CASES)
def test_disappearing_names_aliases_and_ids_require_allow_shrink(tmp_path, old, new, loss):
    kb = make_kb(tmp_path, old)
    if loss:
        with pytest.raises(ShrinkError, match=f"would lose {loss}.*--allow-shrink"):
            import_facts(kb, new)
        assert kb.version == 1
    import_facts(kb, new, allow_shrink=bool(loss))
    assert set(kb.iter_facts()) == set(new)


def test_max_turnover_is_remembered_for_one_source_and_still_rejects_truncation(tmp_path):
    kb = make_kb(tmp_path, SONGS[:100])
    import_facts(kb, SONGS[:100], "chart")
    with pytest.raises(ShrinkError, match="--max-turnover 1"):
        import_facts(kb, SONGS[100:200], "chart")
    import_facts(kb, SONGS[:100], "chart", max_turnover=1)
    assert import_facts(kb, SONGS[100:200], "chart").removed == 100
    for source, facts in ("chart", SONGS[200:210]), ("list", SONGS[100:200]):
        with pytest.raises(ShrinkError):
            import_facts(kb, facts, source)
    with pytest.raises(KbgateError, match="from 0 to 1, got 50"):
        import_facts(kb, SONGS, "chart", max_turnover=50)


def test_max_turnover_accepts_new_ids_but_not_their_loss(tmp_path):
    import_facts(kb := make_kb(tmp_path), CATALOG[:10], max_turnover=1)
    import_facts(kb, CATALOG[10:])
    with pytest.raises(ShrinkError, match="10 of 10 IDs of type song") as raised:
        import_facts(kb, [fact._replace(id=None) for fact in CATALOG[10:]])
    assert "--max-turnover" not in str(raised.value)


def test_truncated_redirect_file_requires_allow_shrink(tmp_path):
    kb = make_kb(tmp_path, [Fact("纸月亮", "song"), Fact("山海", "film"), Fact("雾港", "novel")])
    file = tmp_path / "rules.csv"
    file.write_text("type,domain\nsong,music\nfilm,video\nnovel,reading\n")
    import_redirects(file, kb)
    file.write_text("type,domain\nsong,mus")
    with pytest.raises(ShrinkError, match="1 of 1 linked names of type film, 1 of 1 linked names of type novel"):
        import_redirects(file, kb)
    assert link_names(kb, "纸月亮山海雾港") == ["纸月亮", "山海", "雾港"]
    import_redirects(file, kb, allow_shrink=True)
    assert link_names(kb, "纸月亮山海雾港") == ["纸月亮"]
