"""HTML decoding and parsing, with detection of block pages and CAPTCHAs that are served with HTTP 200."""

import logging
import re
from typing import Annotated

import lxml.html
from cssselect import SelectorError
from lxml import etree
from lxml.cssselect import CSSSelector
from lxml.html import HtmlElement, defs
from pydantic import AfterValidator
from w3lib.encoding import html_body_declared_encoding, html_to_unicode, http_content_type_encoding, resolve_encoding

from kbgate.errors import KbgateError
from kbgate.kb_sources.base import NonEmptyStr

# An article about CAPTCHAs also matches the title pattern, but it is longer than a block page.
_MAX_BLOCK_PAGE_CHARACTERS = 2000
_BLOCK_PAGE_TITLE = re.compile(
    r"captcha|access denied|just a moment|attention required|too many requests|are you a (?:robot|human)"
    r"|verify (?:that )?you are|security check|\b(?:40[134]|429|50[023])\b.*(?:forbidden|not found|error|unavailable)"
    r"|安全验证|人机验证|验证码|访问(?:被拒绝|受限|异常|过于频繁)|アクセス(?:が拒否|制限)",
    re.IGNORECASE,
)
_UNRENDERED_TAGS = frozenset({"rt", "rp", "rtc"})  # ruby annotations are not part of the base text
_LINE_BREAKING_TAGS = defs.block_tags - {"del", "ins"} | {"br", "article", "section", "figcaption", "option"}
_HIDDEN_STYLE = re.compile(r"(?:^|;)\s*display\s*:\s*none\b", re.IGNORECASE)

logger = logging.getLogger(__name__)


def _validate_selector(selector: str) -> str:
    try:
        CSSSelector(selector, translator="html")(lxml.html.Element("html"))
    except (SelectorError, etree.XPathError) as error:
        raise ValueError(f"{selector!r} is not a supported CSS selector ({error})") from None
    return selector


def _validate_encoding(encoding: str) -> str:
    if resolve_encoding(encoding) is None:
        raise ValueError(f"{encoding!r} is not an HTML encoding; use a label such as utf-8, gbk, big5 or shift_jis")
    return encoding


CssSelector = Annotated[NonEmptyStr, AfterValidator(_validate_selector)]
HtmlEncoding = Annotated[NonEmptyStr, AfterValidator(_validate_encoding)]


def decode_html(body: bytes, url: str, encoding: str | None, content_type: str | None = None) -> tuple[str, str]:
    """Return the encoding and the text of ``body`` as a browser would. ``encoding`` overrides ``content_type``."""
    content_type = f"text/html; charset={encoding}" if encoding else content_type
    codec, text = html_to_unicode(content_type, body, url=url)
    if not (codec.startswith("utf") or http_content_type_encoding(content_type) or html_body_declared_encoding(body)):
        logger.warning("%s declares no encoding, and is read as %s. If that is wrong, set encoding.", url, codec)
    return codec, text


def parse_html(html: str) -> HtmlElement:
    """Return the element tree of ``html`` without scripts and styles. An empty page or a block page is an error."""
    try:
        page = lxml.html.document_fromstring(html.encode(), lxml.html.HTMLParser(encoding="utf-8", huge_tree=True))
    except etree.LxmlError:
        raise KbgateError("is an empty page. Check the URL, or retry later.") from None
    etree.strip_elements(page, "script", "style", "template", with_tail=False)
    title = " ".join((page.findtext(".//title") or page.findtext(".//h1") or "").split())
    if _BLOCK_PAGE_TITLE.search(title) and len(extract_text(page)) < _MAX_BLOCK_PAGE_CHARACTERS:
        raise KbgateError(f"is a block page or a CAPTCHA, titled {title!r}. Ask the site's operator for access.")
    return page


def extract_text(element: HtmlElement) -> str:
    """Return the rendered text of ``element`` with whitespace collapsed, without ruby or hidden descendants."""
    parts = []
    walker = etree.iterwalk(element, events=("start", "end", "comment", "pi"))
    for event, node in walker:
        is_skipped = event not in ("start", "end") or (node is not element and _is_hidden(node))
        if not is_skipped and node.tag in _LINE_BREAKING_TAGS:
            parts.append(" ")
        if event != "start":
            parts.append("" if node is element else node.tail or "")
        elif is_skipped:
            walker.skip_subtree()
        else:
            parts.append(node.text or "")
    return " ".join("".join(parts).split())


def _is_hidden(node: HtmlElement) -> bool:
    return node.tag in _UNRENDERED_TAGS or "hidden" in node.attrib or bool(_HIDDEN_STYLE.search(node.get("style", "")))
