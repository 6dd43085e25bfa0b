import json

import pytest

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from tests.sources.mock_site import make_redirect

TABLE = """<tr><th colspan="3">专辑</th></tr><tr><th>年份</th><th>歌曲名称</th><th>备注</th></tr>
<tr><td rowspan="2">2020</td><td>《纸月亮》<sup>[1]</sup></td><td>a</td></tr>
<tr><td>山海 （合唱）</td><td>b</td></tr>"""
OLD_LAYOUT_PAGE = f"""<dd class="lemmaWgt-lemmaTitle-title"><h1>林小满</h1><h2>（内地歌手）</h2></dd>
<ul class="polysemantList-wrapper"><li>▪<span class="selected">内地歌手</span></li>
<li>▪<a>2019年电影</a></li></ul>
<div class="basic-info"><dt>别&nbsp;&nbsp;名</dt><dd>小满、满满<sup>[2]</sup></dd><dt>国籍</dt><dd>中国</dd></div>
<table log-set-param="table_view">{TABLE}</table><dd id="open-tag-item"><span class="taglist"> 歌手 </span></dd>"""
PAGE_DATA = {
    "uname": "an editor",
    "extData": {"redirectFrom": [{"fromTitle": "满满"}], "kpdClassify": [{"name": "歌手"}, {"name": "其他"}]},
    "navigation": {"lemmas": [{"lemmaDesc": "2019年电影"}]},
}
CURRENT_LAYOUT_PAGE = f"""<h1 class="title_x J-lemma-title">林小满</h1><div id="lemmaDesc">内地歌手</div>
<div class="J-basic-info"><dl><div><dt>别名</dt><dd>小满<sup data-tag="ref">[2]</sup></dd></div></dl></div>
<div data-module-type="table"><table><tbody>{TABLE}</tbody></table></div>
<script>window.PAGE_DATA= {json.dumps(PAGE_DATA)}; other()</script>"""
ALIASES = ("小满", "满满")


@pytest.mark.parametrize("page", [OLD_LAYOUT_PAGE, CURRENT_LAYOUT_PAGE], ids=["old", "current"])
def test_both_layouts_yield_titles_aliases_tags_senses_and_columns(read_file, page):
    assert read_file("baike", page, senses={"电影$": "film", "小说": "novel"}, columns={"歌曲": "song"}) == [
        ("林小满", "歌手", ALIASES),
        ("林小满", "film", ALIASES),
        ("纸月亮", "song"),
        ("山海", "song"),
    ]


@pytest.mark.parametrize("page", ["<title>百度安全验证</title>", "<h1>欢迎</h1>"])
def test_saved_block_page_is_rejected(read_file, page):
    with pytest.raises(KbgateError, match="block page"):
        read_file("baike", page, type="singer")


def test_fetch_obeys_robots_txt(read_source, site, caplog):
    site.pages = {
        "/item/林小满": CURRENT_LAYOUT_PAGE,
        "/item/无": make_redirect("/error.html"),
        "/error.html": "<p>抱歉</p>",
    }
    urls = [f"{site.url}/item/无", f"{site.url}/item/林小满"]
    assert read_source("baike", url=urls, type="singer") == [("林小满", "singer", ALIASES)]
    assert "no entry" in caplog.text
    site.pages["/robots.txt"] = "User-agent: Baiduspider\nAllow: /\nUser-agent: *\nDisallow: /"
    site.requests.clear()
    with pytest.raises(KbgateError, match=r"robots\.txt"):
        read_source("baike", url=urls, type="singer")
    assert site.paths == ["/robots.txt"]


def test_card_api_sends_app_id(read_source, site, monkeypatch):
    monkeypatch.setenv("BAIKE_KEY", "my-app-id")
    card = {"title": "林小满", "desc": "歌手", "card": [{"name": "别名", "value": ["<a href=x>小满</a>", "满满"]}]}
    site.pages["/card"] = lambda request: card if request.query["bk_key"] == "林小满" else {}
    keys = {
        "api": "card",
        "url": f"{site.url}/card",
        "key_env": "BAIKE_KEY",
        "terms": ["无", "林小满"],
        "type": "singer",
    }
    assert read_source("baike-api", **keys) == [("林小满", "singer", ALIASES)]
    assert site.requests[0].query["appid"] == "my-app-id"
    for error_body in ({"errno": 2}, {"error": "quota"}):
        site.pages["/card"] = error_body
        with pytest.raises(KbgateError, match=r"rejected.*BAIKE_KEY"):
            read_source("baike-api", **keys)


def test_lemma_api_sends_bearer_token(read_source, site, monkeypatch):
    monkeypatch.setenv("BAIKE_KEY", "my-token")
    site.pages["/lemma"] = {"result": {"lemma_title": "纸月亮", "lemma_desc": "林小满演唱的歌曲", "card": []}}
    keys = {"url": f"{site.url}/lemma", "key_env": "BAIKE_KEY", "terms": "纸月亮", "senses": {"歌曲": "song"}}
    assert read_source("baike-api", **keys) == [("纸月亮", "song")]
    assert site.requests[0].headers["Authorization"] == "Bearer my-token"
    site.pages["/lemma"] = {"code": 216003, "message": "my-token is not valid"}
    with pytest.raises(KbgateError, match=r"\*\*\* is not valid"):
        read_source("baike-api", **keys)


def test_lemma_api_skips_missing_entries_and_lists_senses(read_facts, site, monkeypatch, caplog):
    monkeypatch.setenv("BAIKE_KEY", "my-token")
    song = {
        "lemma_id": 1,
        "lemma_title": "山海",
        "lemma_desc": "歌曲",
        "card": [{"name": "歌曲原唱", "value": ["林小满"]}],
    }
    film = {"lemma_id": 2, "lemma_title": "山海", "lemma_desc": "2019年电影"}
    responses = {
        "无": {"request_id": "1"},
        "空": {"code": "0", "message": "ok", "result": None},
        "山海": {"result": song},
    }
    site.pages["/lemma/get_content"] = lambda request: responses[request.query["search_key"]]
    site.pages["/lemma/get_list_by_title"] = {"result": [song, film]}
    keys = {"url": f"{site.url}/lemma/get_content", "key_env": "BAIKE_KEY", "terms": list(responses)}
    assert read_facts("baike-api", senses={"歌曲": "song", "电影": "film"}, **keys) == [
        Fact("山海", "song", id="1", related=["林小满"]),
        Fact("山海", "film", id="2"),
    ]
    assert site.requests[-1].query["lemma_title"] == "山海"
    assert caplog.text.count("no entry") == 2


def test_each_sense_of_page_has_own_id_and_table_rows_are_related_to_entry(read_facts, tmp_path):
    page_data = {"lemmaId": 1, "navigation": {"lemmas": [{"lemmaId": 2, "lemmaDesc": "2019年电影"}]}}
    (tmp_path / "page.html").write_text(
        CURRENT_LAYOUT_PAGE.replace(json.dumps(PAGE_DATA), json.dumps(page_data)), "utf-8"
    )
    facts = read_facts("baike", path="page.html", type="singer", senses={"电影": "film"}, columns={"歌曲": "song"})
    assert [(fact.type, fact.id, fact.related) for fact in facts[:3]] == [
        ("singer", "1", ()),
        ("film", "2", ()),
        ("song", None, ("林小满",)),
    ]


def test_recorded_pages_are_parsed(read_source, read_file, shared):
    recordings = shared / "services/recorded/baike"
    old_layout_facts = read_source(
        "baike", path=str(recordings / "old_2020_singer.prefix.html"), columns={"歌曲名称": "song"}
    )
    assert old_layout_facts[1] == ("蔡健雅", "歌手", ("Tanya Chua",))
    assert {("All Right", "song"), ("楼下有人", "song")} <= set(old_layout_facts)
    page = (recordings / "new_2024_place.prefix.html").read_text("utf-8")
    page_data = (recordings / "new_2024_place.page_data.json").read_text("utf-8")
    for html in (page, f"{page}<script>window.PAGE_DATA = {page_data}</script>"):
        assert read_file("baike", html, senses={"开发区": "place"}) == [
            ("河北雄安高新技术产业开发区", "place", ("雄安高新区",))
        ]
