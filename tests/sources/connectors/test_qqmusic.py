import json

import pytest

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from tests.sources.mock_site import respond_in_order


def make_envelope(data, code=0):
    return {"code": 0, "req_0": {"code": code, "data": data}}


def make_singer_page(*names, total=0):
    return make_envelope(
        {"singerlist": [{"singer_mid": f"m{name}", "singer_name": name} for name in names], "total": total}
    )


def make_song(song_id):
    return {"id": song_id, "name": f"歌{song_id}", "singer": [{"name": "林小满"}]}


@pytest.fixture
def read_qqmusic(read_source, site):
    def fetch_facts(page, **keys):
        site.pages["/fcg"] = page
        return read_source("qqmusic", opt_in=True, url=f"{site.url}/fcg", **keys)

    return fetch_facts


def get_api_calls(site):
    return [json.loads(request.body)["req_0"] for request in site.requests if request.body]


def test_singer_offset_advances_by_row_count_and_compound_names_are_split(read_qqmusic, site):
    pages = respond_in_order(
        make_singer_page("Luna (露娜)", "L.X.M. 林小满", total=3), make_singer_page("阿Q", total=3)
    )
    assert read_qqmusic(pages, list="singers") == [
        ("Luna", "singer", ("露娜",)),
        ("L.X.M. 林小满", "singer", ("L.X.M.", "林小满")),
        ("阿Q", "singer"),
    ]
    assert [(call["param"]["sin"], call["param"]["cur_page"]) for call in get_api_calls(site)] == [(0, 1), (2, 2)]


def test_songs_are_fetched_for_each_singer(read_qqmusic, site):
    first_page, second_page = (
        make_envelope({"songList": [{"songInfo": make_song(song_id)}], "totalNum": 2}) for song_id in (1, 2)
    )
    facts = read_qqmusic(
        respond_in_order(make_singer_page("林小满", "露娜"), first_page, second_page), list="songs", max_singers=1
    )
    assert set(facts) == {("歌1", "song"), ("歌2", "song"), ("林小满", "singer")}
    assert [(call["param"]["singerMid"], call["param"]["begin"]) for call in get_api_calls(site)[1:]] == [
        ("m林小满", 0),
        ("m林小满", 1),
    ]


def test_songs_keep_ids_and_relations(read_facts, site):
    song = {
        "id": 1,
        "mid": "s1",
        "name": "山海",
        "singer": [{"mid": "a1", "name": "Luna (露娜)"}],
        "album": {"name": "雾港"},
    }
    site.pages["/fcg"] = make_envelope({"songList": [{"songInfo": song}], "totalNum": 1})
    assert read_facts("qqmusic", opt_in=True, url=f"{site.url}/fcg", list="songs", singers="a1") == [
        Fact("山海", "song", id="s1", related=["Luna", "露娜", "雾港"]),
        Fact("Luna", "singer", ["露娜"], id="a1"),
    ]


def test_list_far_below_total_fails_and_is_not_cached(read_qqmusic):
    first_page = make_singer_page("露娜", total=2)
    with pytest.raises(KbgateError, match="after 1 of its 2 rows"):
        read_qqmusic(respond_in_order(first_page, make_singer_page()), list="singers")
    assert len(read_qqmusic(respond_in_order(first_page, make_singer_page("阿Q", total=2)), list="singers")) == 2


def test_rate_limit_code_is_retried(read_qqmusic):
    assert read_qqmusic(respond_in_order(make_envelope({}, 2001), make_singer_page("露娜")), list="singers") == [
        ("露娜", "singer")
    ]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (make_envelope({}, 2000), "requires a signature"),
        (make_envelope({}, 104400), "requires a login"),
        (make_envelope({}, 2001), "rate limit"),
        ({"code": 500001}, "code 500001"),
        (make_envelope({}), "singerlist"),
        ("<html>安全验证</html>", "unexpected response"),
    ],
)
def test_error_on_later_page_fails_source(read_qqmusic, response, cause):
    with pytest.raises(KbgateError, match=cause):
        read_qqmusic(respond_in_order(make_singer_page("露娜"), response), list="singers")


def test_recorded_singers_and_charts_are_parsed(read_qqmusic, site, shared):
    recordings = shared / "services/recorded/qqmusic"
    facts = read_qqmusic((recordings / "singer_list_page1.json").read_bytes(), list="singers", max_singers=111)
    assert len(facts) == 111
    assert ("Taylor Swift", "singer", ("泰勒·斯威夫特",)) in facts
    detail = make_envelope({"data": {"totalNum": 1}, "songInfoList": [make_song(1)]})
    assert ("歌1", "song") in read_qqmusic(
        respond_in_order((recordings / "toplist_getall.json").read_bytes(), detail), list="charts"
    )
    assert {26, 27, 62} <= {call["param"].get("topId") for call in get_api_calls(site)}
