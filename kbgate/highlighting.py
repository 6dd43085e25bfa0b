"""HTML highlighting of mentions, for notebooks and reports."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from itertools import pairwise

from kbgate.linking.mentions import Mention

# Styles are inline, since notebooks strip style sheets, and translucent, to suit both light and dark themes.
_MARK = '<mark style="background:#f5b83d52;color:inherit;border-radius:.25em;padding:.1em .2em;margin:0 .08em">'
_TAG = '<small style="font-size:.7em;opacity:.75;margin-left:.35em;user-select:none" title="{types}">{domains}</small>'
_MAX_TAG_DOMAINS = 3


@dataclass(frozen=True)
class HighlightedText:
    """A text and its mentions, which notebooks and Jinja templates render as HTML."""

    text: str
    mentions: tuple[Mention, ...]

    def __html__(self) -> str:
        start_counts = Counter(mention.start for mention in self.mentions)
        mentions_by_end: defaultdict[int, list[Mention]] = defaultdict(list)
        for mention in self.mentions:
            mentions_by_end[mention.end].append(mention)
        # Mentions may overlap, so the text is split at every offset, and a tag follows its mention's last segment.
        segments, depth = [], 0
        for start, end in pairwise(sorted({0, len(self.text), *start_counts, *mentions_by_end})):
            depth += start_counts[start] - len(mentions_by_end[start])
            segment, tags = escape(self.text[start:end]), "".join(map(_format_tag, mentions_by_end[end]))
            segments.append(f"{_MARK}{segment}{tags}</mark>" if depth else segment)
        # The *_ignore classes stop MathJax from parsing dollar signs as a formula.
        return f'<span class="utterance tex2jax_ignore mathjax_ignore" dir="auto">{"".join(segments)}</span>'

    _repr_html_ = __html__


def highlight(text: str, mentions: Iterable[Mention]) -> HighlightedText:
    """Mark each of ``mentions`` in ``text`` with its domains: ``highlight(text, linker.link(text))``."""
    return HighlightedText(text, tuple(mentions))


def _format_tag(mention: Mention) -> str:
    omitted_count = len(mention.domains) - _MAX_TAG_DOMAINS
    domains = " · ".join(mention.domains[:_MAX_TAG_DOMAINS]) + (f" +{omitted_count}" if omitted_count > 0 else "")
    return _TAG.format(types=escape(", ".join(mention.types)), domains=escape(domains))
