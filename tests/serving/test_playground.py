import re

import pytest

from kbgate.pipelines.serving.app import create_app
from tests.serving.server_process import run_app

HTML_INJECTION = '"><script>alert(1)</script><img src=x onerror=alert(2)>播放纸月亮'


@pytest.fixture(scope="module")
def server(trained):
    with run_app(create_app(trained / "model")) as server:
        yield server


def submit_text(server, page, text):
    page.goto(server.url)
    page.get_by_label("Utterance").fill(text)
    page.get_by_role("button", name="Route").click()
    page.wait_for_selector(".mentions")


def test_playground_explains_utterance_and_escapes_html(server, page):
    submit_text(server, page, HTML_INJECTION)
    assert page.locator(".mentions .utterance").inner_text() == HTML_INJECTION + "music"
    assert page.locator("mark").inner_text() == "纸月亮music"
    assert page.get_by_label("Utterance").input_value() == HTML_INJECTION
    assert page.locator(".mentions script, main img").count() == 0
    assert page.locator(".predictions section > .muted").all_inner_texts() == ["With knowledge", "Without knowledge"]
    assert page.locator(".predictions b").first.inner_text() == server.predict_label(HTML_INJECTION)


@pytest.mark.parametrize("width", [390, 1280])
def test_playground_shows_entities_within_viewport_and_typing_replaces_text(server, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    submit_text(server, page, "播放纸月亮")
    assert page.locator('.entities [data-heading="Record"]').inner_text().split()[:2] == ["纸月亮", "song"]
    assert page.evaluate("document.documentElement.scrollWidth") == width
    page.wait_for_function("() => document.activeElement.name === 'text'")
    page.keyboard.type("rain")
    assert page.get_by_label("Utterance").input_value() == "rain"


def test_playground_shows_abstention_without_knowledge(server):
    assert server.post("/", data={"text": "zzkq vv"}).text.count("abstains: the score") == 2
    assert "abstains" not in server.post("/", data={"text": "明天天气怎么样"}).text


def test_playground_counts_unlisted_mentions_and_has_no_negative_zero(server):
    html = server.post("/", data={"text": "播放纸月亮，红烧肉，" * 30}).text
    assert "The first 50 of 60 mentions are listed." in html
    assert html.count("<mark") == 60
    assert "+0.00" in re.findall(r'"Effect">([^<]+)', html)
    assert "-0.00" not in html
