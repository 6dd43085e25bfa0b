"""``kb verify`` and ``kb migrate``."""

import typer

import kbgate
from kbgate.cli.kb.changes import DryRun, NoIndex
from kbgate.cli.options import AsJson, KbPath
from kbgate.cli.output import echo_json

app = typer.Typer()


@app.command("verify")
def verify_kb(kb: KbPath, as_json: AsJson = False) -> None:
    """Check the file's structure and content checksums. The exit status is 1 if it is corrupt.

    Example: kbgate kb verify --kb kb.sqlite
    """
    knowledge_base = kbgate.KnowledgeBase.open(kb)
    knowledge_base.verify()
    version, format_version = knowledge_base.version, knowledge_base.format_version
    if as_json:
        echo_json({"valid": True, "version": version, "format": format_version})
    else:
        scope = " Format 1 has checksums only for imported names; kb migrate adds the rest." * (format_version == 1)
        typer.echo(f"{kb} is valid: version {version}, format {format_version}.{scope}")


@app.command("migrate")
def migrate_kb(kb: KbPath, no_index: NoIndex = False, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Convert the file to the current format, with its history. Any change also does; upgrade readers first.

    Example: kbgate kb migrate --kb kb.sqlite
    """
    from kbgate.kb.schema import FORMAT_VERSION
    from kbgate.pipelines.changes import migrate

    changed = migrate(kbgate.KnowledgeBase.open(kb), dry_run=dry_run, index=not no_index)
    if as_json:
        echo_json({"changed": changed, "format": FORMAT_VERSION})
    elif not changed:
        typer.echo(f"{kb} already has format {FORMAT_VERSION}.")
    elif dry_run:
        typer.echo(f"{kb} can be migrated to format {FORMAT_VERSION}. Dry run: nothing was saved.")
    else:
        typer.echo(f"Migrated {kb} to format {FORMAT_VERSION}.")
