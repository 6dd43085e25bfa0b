"""The arguments, options and option groups that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from kbgate.cli.option_groups import Command, group_options
from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.files.formats.registry import FORMATS

_DATA_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx", ".parquet", ".yml", ".yaml", ".gz", ".bz2")


def is_data_file(argument: str) -> bool:
    """Return True if ``argument`` is the path of an existing file and has a data suffix, such as ``.csv``."""
    # Path.is_file raises for a string that is too long to be a path.
    return argument.lower().endswith(_DATA_SUFFIXES) and os.path.isfile(argument)  # noqa: PTH113


def _validate_texts(texts: list[str]) -> list[str]:
    for position, text in enumerate(texts, 1):
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise KbgateError(f"Text {position} is not valid UTF-8. Set the terminal's encoding to UTF-8.")
        if is_data_file(text) or texts == ["-"]:
            kind = "standard input" if text == "-" else "a file"
            raise KbgateError(
                f"{text} is {kind}, not a text. For its rows, run `kbgate annotate {text} -o -` with --kb or --model."
            )
    return texts


def _declare_option(value_type: Any, flag: str, metavar: str | None, help_text: str) -> Any:
    """Return the annotation of an optional member of an option group."""
    return Annotated[value_type | None, typer.Option(flag, metavar=metavar, help=help_text)]


Texts = Annotated[list[str], typer.Argument(metavar="TEXT...", callback=_validate_texts)]
KbPath = Annotated[Path, typer.Option("--kb", metavar="KB", help="The knowledge base file.")]
ModelKbPath = Annotated[
    Path | None, typer.Option("--kb", metavar="KB", help="The knowledge base. Default: the one the model records.")
]
TrainingKb = Annotated[
    Path | None, typer.Option("--kb", metavar="KB", help="The knowledge base. Omit it to train a text-only model.")
]
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model directory from train or train-joint.")]
ModelOutput = Annotated[Path, typer.Option("--output", "-o", metavar="MODEL", help="The model's output directory.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Atomically replace an existing output.")]
Device = Annotated[str | None, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. Default: a GPU if available.")]
Threads = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="A network's threads in each process. Default: its share of the usable cores."
    ),
]
Language = Annotated[
    str | None, typer.Option(metavar="NAME", help="For a joint model: the language. Default: detected from the script.")
]
Task = Annotated[str | None, typer.Option(metavar="NAME", help="For a joint model: the task to predict. Default: all.")]
ScoredTask = Annotated[
    str | None, typer.Option(metavar="NAME", help="For a joint model: the task. Default: inferred from FILE's labels.")
]
CnProbaseUrl = Annotated[
    str | None,
    typer.Option("--cnprobase", metavar="URL", help="Also link with CN-Probase. Utterances are sent there and cached."),
]
MaxDrop = Annotated[
    float, typer.Option("--max-drop", metavar="POINTS", help="The maximum decrease in a metric, in percentage points.")
]
ReportPath = Annotated[
    Path | None, typer.Option("--report", metavar="OUT.html", help="Also write a self-contained HTML report.")
]

# Keyed by the parameters of TableOptions.
_TABLE_OPTIONS = {
    "encoding": _declare_option(str, "--encoding", "NAME", "The input encoding, such as gb18030. Default: detected."),
    "format": _declare_option(str, "--format", "NAME", f"The input format: {', '.join(FORMATS)}. Default: detected."),
    "separator": _declare_option(str, "--separator", "CHAR", "One character, or tab. Default: detected."),
    "header": _declare_option(bool, "--header/--no-header", None, "Whether there is a header row. Default: detected."),
    "sheet": _declare_option(str, "--sheet", "NAME", "The worksheet's name or number."),
    "rows": _declare_option(str, "--rows", "PATH", "The dotted path of the rows in a JSON document: data.items."),
}
# The options for optional columns, keyed by the role that they accompany.
_OPTIONAL_COLUMN_OPTIONS = {
    "label": {
        "entities_column": _declare_option(str, "--entities-column", "COLUMN", "The span labels. Default: detected."),
        "split": _declare_option(
            str, "--split", "NAME", "In a directory per intent, read NAME* files. Default: train."
        ),
    },
    "aliases": {
        "id_column": _declare_option(str, "--id-column", "COLUMN", "The ID. Rows that repeat an ID add names to it."),
        "popularity_column": _declare_option(str, "--popularity-column", "COLUMN", "A non-negative number."),
        "related_columns": _declare_option(list[str], "--related-column", "COLUMN", "Related names. Repeatable."),
        "attribute_columns": _declare_option(
            list[str], "--attribute-column", "COLUMN", "A column to store and return with the entity. Repeatable."
        ),
        "reading_column": _declare_option(str, "--reading-column", "COLUMN", "The name's pronunciation, such as kana."),
        "detect_columns": _declare_option(
            bool,
            "--detect-columns/--no-detect-columns",
            None,
            "Whether to find the ID, popularity, related and reading columns by their headers.",
        ),
    },
}
# Keyed by the parameters of Settings.from_toml.
_SPECIFIC_SETTING_OPTIONS = {
    "preset": _declare_option(str, "--preset", "NAME", "accurate (the default), paper or, for one task, fast."),
    "backbone": _declare_option(str, "--backbone", "NAME", "A Hugging Face model or directory. Default: by language."),
    "encoder": _declare_option(
        str, "--encoder", "NAME", "cls, mean, textcnn, bilstm, birnn-attention, han, multihead or transformer."
    ),
    "fusion": _declare_option(str, "--fusion", "NAME", "none, mention, concat, gtmu, gtmu-context, glu, gtu or gtru."),
    "gate_depth": _declare_option(int, "--gate-depth", "N", "The layer count of the gtmu gate, from 1 to 5."),
    "alpha": _declare_option(float, "--alpha", "A", "The weight of the task adversarial loss; 0 disables it."),
    "beta": _declare_option(float, "--beta", "B", "The weight of the language adversarial loss; 0 disables it."),
}
_COMMON_SETTING_OPTIONS = {
    "epochs": _declare_option(int, "--epochs", "N", "The epoch count. Default: derived from the row count."),
    "seed": _declare_option(int, "--seed", "N", "The random seed. The same seed gives the same model."),
    "target_precision": _declare_option(
        float, "--target-precision", "P", "The precision that the abstention threshold targets. Default: 0.95."
    ),
    "out_of_scope": _declare_option(list[str], "--out-of-scope", "LABEL", "A label to abstain on. Repeatable."),
    "device": _declare_option(str, "--device", "NAME", "cpu, cuda or cuda:N. Default: a GPU if available."),
    "path": _declare_option(Path, "--settings", "FILE", "A TOML file of settings. Command-line options override it."),
}


def add_table_options(*roles: str) -> Callable[[Command], Command]:
    """Replace a command's ``table`` parameter with the table options and a ``--ROLE-column`` for each of ``roles``."""
    help_template = "The header or number of the {} column. Default: detected from the headers."
    column_options = {
        f"{role}_column": _declare_option(str, f"--{role}-column", "COLUMN", help_template.format(role))
        for role in roles
    }
    for role in roles:
        column_options |= _OPTIONAL_COLUMN_OPTIONS.get(role, {})
    return group_options("table", column_options | _TABLE_OPTIONS, TableOptions)


def add_setting_options(*names: str) -> Callable[[Command], Command]:
    """Add the training options in ``names`` and the common ones, passed as the arguments of ``Settings.from_toml``."""
    options = {name: _SPECIFIC_SETTING_OPTIONS[name] for name in names} | _COMMON_SETTING_OPTIONS
    return group_options("setting_options", options, dict)
