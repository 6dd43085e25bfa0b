"""Parsing of the Markdown documentation pages."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
LINE_LENGTH = 120


class CodeBlock(NamedTuple):
    """A fenced code block. An info string such as ``csv title="names.csv"`` sets ``file_name``."""

    language: str
    file_name: str | None
    text: str


def get_page_path(name):
    return ROOT / "docs" / f"{name}.md"


def parse_blocks(page, language=None):
    """Return the code blocks of ``page`` in order, filtered by ``language`` if it is given."""
    blocks = []
    for token in _parse_tokens(page):
        if token.type == "fence":
            title = re.search(r'title="(.+)"', token.info)
            blocks.append(CodeBlock(token.info.partition(" ")[0], title and title[1], token.content))
    return [block for block in blocks if language in (None, block.language)]


def parse_code_spans(page):
    return [token.content for token in _parse_inline_tokens(page) if token.type == "code_inline"]


def parse_links(page):
    """Return the targets of links and images, whether in Markdown or in HTML."""
    targets = []
    for token in [*_parse_tokens(page), *_parse_inline_tokens(page)]:
        targets += [token.attrs[name] for name in ("href", "src") if name in token.attrs]
        if token.type.startswith("html_"):
            targets += re.findall(r'(?:href|src)="([^"]+)"', token.content)
    return targets


def parse_anchors(page):
    """Return the anchors that GitHub generates for the headings of ``page``."""
    tokens, slug_counts, anchors = _parse_tokens(page), Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
            slug_counts[slug] += 1
    return anchors


def _parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def _parse_inline_tokens(page):
    return [child for token in _parse_tokens(page) for child in token.children or ()]
