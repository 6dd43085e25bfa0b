"""``kbgate check``."""

from pathlib import Path
from typing import Annotated

import typer

from kbgate.cli.options import AsJson, TableOptions, add_table_options
from kbgate.cli.output import echo_json
from kbgate.formatting import format_count

app = typer.Typer()


@app.command()
@add_table_options("text", "label")
def check(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Training files or directories.")],
    *,
    dev: Annotated[Path | None, typer.Option(metavar="FILE", help="A dev set, to check for leakage.")] = None,
    kb: Annotated[
        Path | None, typer.Option("--kb", metavar="KB", help="Report coverage by this KB; --label-errors uses it.")
    ] = None,
    label_errors: Annotated[
        bool, typer.Option("--label-errors", help="Also report labels that a cross-validated fast model disputes.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 on any finding.")] = False,
    as_json: AsJson = False,
    table: TableOptions,
) -> None:
    """Find duplicates, conflicting labels, invalid spans, leaks and tiny classes in training data.

    Example: kbgate check train.csv --dev dev.csv --kb kb.sqlite
    """
    from kbgate.pipelines import checking

    report = checking.check(files, dev=dev, kb=kb, options=table, label_errors=label_errors)
    if as_json:
        echo_json(report.to_dict())
    else:
        lines = [f"{finding} [{finding.kind}]" for finding in report.findings]
        for label, row_count, covered_count, top_domain in report.coverage:
            coverage = f"{covered_count} of {row_count} rows ({covered_count / row_count:.0%}) mention a name in the KB"
            lines.append(f"{label}: {coverage}{f', mostly of the domain {top_domain}' if top_domain else ''}.")
        totals = {"row": report.row_count, "label": report.label_count, "finding": len(report.findings)}
        lines.append(", ".join(format_count(count, noun) for noun, count in totals.items()) + ".")
        typer.echo("\n".join(lines))
    if strict and report.findings:
        raise typer.Exit(1)
