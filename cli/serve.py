"""``kbgate serve``."""

from contextlib import suppress
from typing import Annotated

import typer

from kbgate.cli.options import CnProbaseUrl, Device, Language, ModelKbPath, ModelPath, Task, Threads
from kbgate.pipelines.serving.options import DEFAULTS, ServerOptions

app = typer.Typer()


@app.command()
def serve(
    model: ModelPath,
    *,
    kb: ModelKbPath = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="0.0.0.0 binds all interfaces.")] = DEFAULTS.host,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="0 selects a free port.")] = DEFAULTS.port,
    workers: Annotated[
        int, typer.Option(min=1, metavar="N", help="Worker processes on the one port. Use one for each core.")
    ] = DEFAULTS.workers,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A Host header to accept, such as a proxy's. Repeatable.")
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, metavar="N", help="Maximum number of queued texts; further requests get 503.")
    ] = DEFAULTS.max_queue,
    log_utterances: Annotated[
        bool, typer.Option("--log-utterances", help="Log each response, including its texts, as a line of JSON.")
    ] = False,
    language: Language = None,
    task: Task = None,
    cnprobase: CnProbaseUrl = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Classify texts over HTTP. A new model or knowledge base version is loaded without a restart.

    If KBGATE_API_KEY is set, requests need the header `Authorization: Bearer KEY`.

    Example: kbgate serve model --kb kb.sqlite --port 8000 --workers 4
    """
    from kbgate.pipelines.serving import server

    options = ServerOptions(host, port, tuple(allow_host or ()), language, task, max_queue, log_utterances, workers)
    with suppress(KeyboardInterrupt):  # uvicorn re-raises it after a graceful shutdown
        server.serve(model, kb, options, cnprobase=cnprobase, device=device, threads=threads)
