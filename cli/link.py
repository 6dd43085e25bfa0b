"""``kbgate link``."""

import gc
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from kbgate.cli.entity_options import Fuzzy
from kbgate.cli.options import AsJson, CnProbaseUrl, KbPath, Texts
from kbgate.cli.output import echo_json, echo_table, highlight_spans

if TYPE_CHECKING:
    from kbgate.linking.mentions import Mention

app = typer.Typer()


@app.command()
def link(
    texts: Texts,
    kb: KbPath,
    all_matches: Annotated[bool, typer.Option("--all-matches", help="Include overlapping matches.")] = False,
    fuzzy: Fuzzy = False,
    as_json: AsJson = False,
    cnprobase: CnProbaseUrl = None,
) -> None:
    """Find the knowledge base's names in each text.

    Example: kbgate link 放林小满的纸月亮 --kb kb.sqlite
    """
    from kbgate.model.results import Result, ResultFormat
    from kbgate.pipelines.opening import open_linker

    if "torch" not in sys.modules:  # in a host process, its extensions would report frozen objects as leaks
        gc.freeze()  # otherwise the collections at exit traverse every imported module
    linker = open_linker(kb, cnprobase)
    for text, mentions in zip(texts, linker.link_many(texts, all_matches, fuzzy=fuzzy), strict=True):
        if as_json:
            echo_json(Result(ResultFormat("link"), text, mentions).to_json())
        else:
            typer.echo(highlight_spans(text, [(mention.start, mention.end) for mention in mentions]))
            echo_table(list(map(_format_mention, mentions)) or [("no mentions",)], indent="  ")


def _format_mention(mention: Mention) -> tuple[str, ...]:
    omitted = f" and {mention.entity_count - len(mention.entities):,} more" if mention.entity_count else ""
    match = "" if mention.match == "exact" else f" ({mention.match})"
    return (
        f"[{mention.start}, {mention.end})",
        mention.text + (f" = {', '.join(mention.entities)}{omitted}" if mention.entities else "") + match,
        f"{', '.join(mention.types)} → {', '.join(mention.domains)}",
        f"score {mention.score:.2f}",
        f"from {', '.join(mention.sources)}",
    )
