from urllib.parse import parse_qsl

import pytest

from kbgate.errors import KbgateError
from tests.sources.mock_site import MockResponse, respond_in_order


def make_sparql_response(*rows):
    return {"results": {"bindings": list(rows)}}


def make_sparql_row(item, name=None, language="zh", alias=None):
    values = {"item": item, "name": name, "alias": alias}
    return {key: {"value": value, "xml:lang": language} for key, value in values.items() if value}


def make_members_response(*titles, **continuation):
    pages = [{"title": title, "ns": 14 if title.startswith("Category:") else 0} for title in titles]
    return {"query": {"categorymembers": pages}} | ({"continue": continuation} if continuation else {})


@pytest.fixture
def read_api(read_source, site):
    def fetch_facts(kind, page, **keys):
        site.pages["/api"] = page
        return read_source(kind, url=f"{site.url}/api", type="song", **keys)

    return fetch_facts


def test_sparql_paginates_by_item_and_prefers_simplified_labels(read_api, site, pauses):
    first_page = make_sparql_response(
        make_sparql_row("Q1", "紙月亮", alias="月亮"), make_sparql_row("Q1", "纸月亮", "zh-hans"), make_sparql_row("Q2")
    )
    pages = respond_in_order(first_page, MockResponse(status=429), make_sparql_response(make_sparql_row("Q3", "山海")))
    facts = read_api("wikidata", pages, classes="Q7366", subclasses=True, page_size=2, related=[])
    assert facts == [("纸月亮", "song", ("紙月亮", "月亮")), ("山海", "song")]
    assert "?item wdt:P31/wdt:P279* ?class" in site.requests[0].query["query"]
    assert "LIMIT 2 OFFSET 2" in site.requests[-1].query["query"]
    assert pauses == [60]
    assert "/robots.txt" not in site.paths


def test_query_timeout_during_streaming_raises(read_api):
    truncated_body = '{"results":{"bindings":[{"na\nSPARQL-QUERY: x\njava.util.concurrent.TimeoutException'
    with pytest.raises(KbgateError, match="query timeout"):
        read_api("wikidata", truncated_body, classes="Q7366")


def test_contact_is_required_before_any_request(read_api, site):
    with pytest.raises(KbgateError, match="KBGATE_CONTACT"):
        read_api("wikidata", make_sparql_response(), classes="Q7366", contact=None)
    assert site.requests == []


def test_categories_are_paginated_and_traversed_to_depth(read_api, site, pauses):
    pages = respond_in_order(
        make_members_response("纸月亮 (歌曲)", "Category:B", cmcontinue="x", **{"continue": "-||"}),
        {"error": {"code": "maxlag"}},
        make_members_response("Category:A"),
        make_members_response("山海", "Category:C"),
    )
    assert read_api("mediawiki", pages, category="A", depth=1) == [("纸月亮", "song"), ("山海", "song")]
    assert [request.query["cmtitle"] for request in site.requests] == ["Category:A"] * 3 + ["Category:B"]
    assert (site.requests[2].query["cmcontinue"], site.requests[2].query["continue"]) == ("x", "-||")
    assert pauses == [5]


def test_titles_are_converted_to_requested_variant(read_api, site):
    canonical_title = {"query": {"pages": [{"title": "Category:華語歌曲", "ns": 14}]}}
    variants = {"query": {"pages": [{"title": "紙月亮", "varianttitles": {"zh-cn": "纸月亮"}}]}}
    facts = read_api(
        "mediawiki",
        respond_in_order(canonical_title, make_members_response("紙月亮"), variants),
        category="华语歌曲",
        variant="zh-CN",
    )
    assert facts == [("纸月亮", "song", ("紙月亮",))]
    assert site.requests[1].query["cmtitle"] == "Category:華語歌曲"
    assert (site.requests[2].query, dict(parse_qsl(site.requests[2].body.decode()))["titles"]) == ({}, "紙月亮")


@pytest.mark.parametrize(
    ("category", "namespace", "expected"), [("分类:歌曲", 14, "分类:歌曲"), ("Re:零", 0, "Category:Re:零")]
)
def test_category_prefix_is_added_unless_wiki_recognizes_one(read_api, site, category, namespace, expected):
    title_response = {"query": {"pages": [{"title": category, "ns": namespace}]}}
    read_api("mediawiki", respond_in_order(title_response, make_members_response("山海")), category=category)
    assert site.requests[-1].query["cmtitle"] == expected


def test_internal_api_error_is_retried_and_page_id_is_kept(read_facts, site, pauses):
    members = {"query": {"categorymembers": [{"title": "山海", "ns": 0, "pageid": 7}]}}
    site.pages["/api"] = respond_in_order({"error": {"code": "internal_api_error_DBQueryError"}}, members)
    [fact] = read_facts("mediawiki", url=f"{site.url}/api", category="A", type="song")
    assert (fact.name, fact.id, pauses) == ("山海", "7", [5])


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ({"error": {"code": "invalidcategory"}}, "invalidcategory"),
        ({}, "no page list"),
        (make_members_response(), "does not exist"),
        (make_members_response("山海", cmcontinue="same"), "same page"),
    ],
)
def test_invalid_category_response_raises(read_api, response, cause):
    with pytest.raises(KbgateError, match=cause):
        read_api("mediawiki", response, category="A")


def test_recorded_responses_are_parsed(read_api, shared, pauses):
    recordings = shared / "services/recorded"
    responses = [
        (recordings / f"mediawiki/{name}.json").read_bytes() for name in ("error_maxlag", "categorymembers_physics")
    ]
    assert read_api("mediawiki", respond_in_order(*responses), category="Physics")[:2] == [
        ("Physics", "song"),
        ("AIC Judd Award", "song"),
    ]
    rows = (recordings / "wikidata/sparql_2016.json").read_bytes()
    assert ("Piper Club", "song") in read_api("wikidata", rows, query="SELECT *", variable="oLabel")
