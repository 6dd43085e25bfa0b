import pytest

from kbgate.errors import KbgateError
from kbgate.kb_sources.http.html import decode_html
from tests.sources.mock_site import MockResponse, make_redirect


def render_menu(*dishes, footer=""):
    return "<ul>" + "".join(f'<li class="dish">{dish}</li>' for dish in dishes) + f"</ul>{footer}"


def render_next_link(href):
    return f'<a class="next" href="{href}">下一页</a>'


@pytest.fixture
def crawl_site(read_source, site):
    def crawl_names(**keys):
        keys = {"url": f"{site.url}/1", "type": "dish", "select": "li.dish", "next": "a.next", **keys}
        return [name for name, _ in read_source("html", **keys)]

    return crawl_names


def test_pagination_fetches_each_page_once(crawl_site, site):
    site.pages = {"/1": render_menu(" 红烧\n<b>肉</b> ", "汤<script>x</script>", footer=render_next_link("2#top"))}
    site.pages["/2"] = render_menu("凉面", footer=render_next_link("/1"))
    assert crawl_site() == ["红烧 肉", "汤", "凉面"]
    assert site.paths == ["/robots.txt", "/1", "/2"]


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "text/html"}])
def test_meta_charset_is_used_when_header_has_none(crawl_site, site, headers):
    page = '<meta http-equiv="Content-Type" content="text/html; charset=gb2312"><li>囍宴拼盘</li>'
    site.pages["/1"] = MockResponse(page.encode("gbk"), headers=headers)
    assert crawl_site(select="li") == ["囍宴拼盘"]


def test_wrong_declared_charset_requires_encoding_key(crawl_site, site):
    site.pages["/1"] = MockResponse(
        render_menu("囍宴拼盘").encode("gbk"), headers={"Content-Type": "text/html; charset=utf-8"}
    )
    with pytest.raises(KbgateError, match="Set encoding"):
        crawl_site()
    assert crawl_site(encoding="gbk") == ["囍宴拼盘"]


def test_follow_respects_depth_hosts_and_robots_txt(crawl_site, site, other_site, caplog):
    targets = ["/川菜", "/dead", "/private", "/away", f"{other_site.url}/x", "javascript:void(0)"]
    site.pages = {
        "/robots.txt": "User-agent: *\nDisallow: /private",
        "/1": "<nav>" + "".join(f'<a href="{href}">x</a>' for href in targets) + "</nav>",
        "/川菜": render_menu("回锅肉", footer='<nav><a href="/deeper">x</a></nav>'),
        "/away": make_redirect(f"{other_site.url}/y"),
    }
    assert crawl_site(follow="nav") == ["回锅肉"]
    assert site.paths == ["/robots.txt", "/1", "/川菜", "/dead", "/away"]
    assert other_site.requests == []
    assert "not found: 1" in caplog.text


@pytest.mark.parametrize(
    ("second_page", "cause"),
    [
        ("<title>Just a moment...</title>" + render_menu("Checking your browser"), "block page or a CAPTCHA"),
        ("<p>Please sign in</p>", "no match for select"),
        ("", "empty page"),
        (MockResponse(status=404), "HTTP 404"),
        (make_redirect("/private"), "robots.txt"),
    ],
)
def test_invalid_next_page_fails_source(crawl_site, site, second_page, cause):
    site.pages = {
        "/robots.txt": "User-agent: kbgate\nDisallow: /private",
        "/1": render_menu("汤", footer=render_next_link("/2")),
    }
    site.pages["/2"] = second_page
    with pytest.raises(KbgateError, match=cause):
        crawl_site()
    assert "/private" not in site.paths


def test_robots_txt_server_error_prevents_fetching(crawl_site, site):
    site.pages = {"/robots.txt": MockResponse(status=503), "/1": render_menu("汤")}
    with pytest.raises(KbgateError, match=r"robots\.txt returned HTTP 503"):
        crawl_site(retries=0)
    assert site.paths == ["/robots.txt"]


def test_empty_selector_and_attribute_are_supported(crawl_site, site):
    site.pages = {"/1": '<img alt="凉面">' + render_next_link("/2"), "/2": '<p class="none">没有了</p>'}
    assert crawl_site(select="img", attribute="alt", empty="p.none") == ["凉面"]


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("Blue<br>Moon", "Blue Moon"),
        ("<div>Blue</div><p>Mo<b>o</b><!-- x -->n</p>", "Blue Moon"),
        ("<ruby>東京<rp>(</rp><rt>とうきょう</rt><rp>)</rp></ruby>駅", "東京駅"),
        ('汤<span hidden>售<b>罄</b></span><i style="color:red; display: none">x</i>面', "汤面"),
    ],
)
def test_names_are_rendered_text(crawl_site, site, markup, expected):
    site.pages["/1"] = render_menu(markup) + "tail"
    assert crawl_site() == [expected]


def test_link_query_uses_document_encoding_and_path_uses_utf8(crawl_site, site):
    page = '<meta charset="gbk">' + render_menu("汤", footer=render_next_link("/菜?tag=川菜"))
    site.pages = {"/1": page.encode("gbk"), "/菜": render_menu("回锅肉")}
    assert crawl_site() == ["汤", "回锅肉"]
    assert site.requests[-1].target == "/%E8%8F%9C?tag=%B4%A8%B2%CB"


def test_undeclared_encoding_is_guessed_from_url_and_logged(caplog):
    page = render_menu("宫保鸡丁", "凉面")
    assert decode_html(page.encode("gbk"), "http://menu.example.cn/", None)[1] == page
    assert "declares no encoding" in caplog.text


def test_misspelled_encoding_is_rejected(crawl_site):
    with pytest.raises(ValueError, match="'gkb' is not an HTML encoding"):
        crawl_site(encoding="gkb")


def test_rejected_and_non_html_links_are_skipped_unless_they_dominate(crawl_site, site, caplog):
    site.pages = {
        "/1": "".join(f'<a href="/{path}">x</a>' for path in "abc"),
        "/a": MockResponse(b"%PDF-1.7", headers={"Content-Type": "application/pdf"}),
        "/b": MockResponse(status=403),
        "/c": render_menu("汤"),
    }
    assert crawl_site(follow="a") == ["汤"]
    assert "not HTML: 1" in caplog.text
    assert "rejected by the server: 1" in caplog.text
    site.pages["/c"] = MockResponse(status=403)
    with pytest.raises(KbgateError, match=r"3 followed links were rejected.*HTTP 403"):
        crawl_site(follow="a")


def test_crawl_stops_after_consecutive_rejections(crawl_site, site):
    site.pages = {"/1": "".join(f'<a href="/a?{index}">x</a>' for index in range(80)), "/a": MockResponse(status=403)}
    with pytest.raises(KbgateError, match="rejected 50 links in a row"):
        crawl_site(follow="a")
    assert site.paths.count("/a") == 50


@pytest.mark.parametrize(
    "robots_txt",
    [MockResponse(status=204), make_redirect("/robots.txt"), "User-agent: kb\nDisallow: /\nUser-agent: *\nAllow: /"],
)
def test_robots_txt_without_applicable_rule_allows_crawl(crawl_site, site, robots_txt):
    site.pages = {"/robots.txt": robots_txt, "/1": render_menu("汤")}
    assert crawl_site() == ["汤"]


@pytest.mark.parametrize(
    "robots_txt", ["User-agent: kb\nAllow: /\nUser-agent: *\nDisallow: /", "user-agent: KBGate/1.0\rDisallow: /"]
)
def test_robots_txt_group_is_selected_by_whole_token(crawl_site, site, robots_txt):
    site.pages = {"/robots.txt": robots_txt, "/1": render_menu("汤")}
    with pytest.raises(KbgateError, match="disallowed"):
        crawl_site()


def test_exceeding_max_pages_raises(crawl_site, site):
    site.pages["/1"] = lambda request: render_menu(
        "汤", footer=render_next_link(f"/1?n={int(request.query.get('n', 0)) + 1}")
    )
    with pytest.raises(KbgateError, match="max_pages"):
        crawl_site(max_pages=3)


def test_failed_crawl_resumes_and_completed_crawl_restarts(crawl_site, site):
    site.pages = {"/1": render_menu("汤", footer=render_next_link("/2")), "/2": "<title>安全验证</title>"}
    with pytest.raises(KbgateError):
        crawl_site()
    site.pages["/2"] = render_menu("凉面")
    assert crawl_site() == ["汤", "凉面"]
    assert site.paths.count("/1") == 1
    site.pages["/1"] = render_menu("粥")
    assert crawl_site() == ["粥"]
