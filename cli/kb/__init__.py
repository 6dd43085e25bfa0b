"""The ``kbgate kb`` commands. They import SQLAlchemy lazily, through ``kbgate.KnowledgeBase`` or a local import."""

import gc

import typer

from kbgate.cli.kb import (
    adding,
    building,
    curation,
    exporting,
    guard,
    history,
    importing,
    inspection,
    maintenance,
    suggesting,
)

_GC_ALLOCATION_THRESHOLD = 100_000

app = typer.Typer(help="Build, inspect and curate a knowledge base.", no_args_is_help=True)
for module in (importing, building, guard, inspection, adding, suggesting, curation, history, exporting, maintenance):
    app.add_typer(module.app)


@app.callback()
def _reduce_garbage_collection() -> None:
    # These commands allocate millions of short-lived tuples without cycles, which the collector would traverse.
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
