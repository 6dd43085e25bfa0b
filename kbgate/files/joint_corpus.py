"""The language × task grid of corpora: a TOML file, or a directory of LANGUAGE/TASK/{train,dev,test}.* files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.files.corpus import Example, read_corpus
from kbgate.files.streams import read_toml
from kbgate.formatting import format_validation_error

SPLITS = ("train", "dev", "test")
_HINT = 'Write each cell as [[cell]] with language = "zh", task = "topic", train = "FILE" and optionally dev and test.'

type _GridPaths = dict[tuple[str, str], list[list[Path]]]  # (language, task) -> the files of each of SPLITS
type _FileNames = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


@dataclass(frozen=True)
class Cell:
    """The examples of one task in one language. ``test`` is read only to exclude its texts from training."""

    language: str
    task: str
    train: Sequence[Example]
    dev: Sequence[Example] = ()
    test: Sequence[Example] = ()

    def __str__(self) -> str:
        return f"{self.language}/{self.task}"


class _GridSchema(BaseModel, extra="forbid"):
    cell: list[dict[str, Any]] = []


class _CellSchema(BaseModel, extra="forbid"):
    language: str = Field(min_length=1)
    task: str = Field(min_length=1)
    train: _FileNames = []
    dev: _FileNames = []
    test: _FileNames = []


def read_grid(path: Path, options: TableOptions) -> list[Cell]:
    """Read the cells of the grid at ``path``, sorted by language and task."""
    grid_paths = _scan_grid_directory(path) if path.is_dir() else _read_grid_file(path)
    if not grid_paths:
        raise KbgateError(f"{path} has no cells. Pass a directory of LANGUAGE/TASK/train.*, or a TOML file. {_HINT}")
    cells = []
    for (language, task), split_paths in sorted(grid_paths.items()):
        if not split_paths[0]:
            raise KbgateError(f"The cell {language}/{task} of {path} has no train file. Add one, or remove the cell.")
        try:
            cells.append(Cell(language, task, *(read_corpus(paths, options) for paths in split_paths)))
        except KbgateError as error:
            raise KbgateError(f"In the cell {language}/{task}: {error}") from error
    return cells


def _scan_grid_directory(root: Path) -> _GridPaths:
    return {
        (directory.parent.name, directory.name): [
            [file for file in sorted(directory.iterdir()) if file.name.lower().partition(".")[0] == split]
            for split in SPLITS
        ]
        for directory in root.glob("[!.]*/[!.]*")
        if directory.is_dir()
    }


def _read_grid_file(path: Path) -> _GridPaths:
    grid_paths: _GridPaths = {}
    for number, table in enumerate(_validate_table(_GridSchema, read_toml(path, _HINT), str(path)).cell, 1):
        cell = _validate_table(_CellSchema, table, location := f"{path}, cell {number}")
        if (key := (cell.language, cell.task)) in grid_paths:
            raise KbgateError(f"{location}: {'/'.join(key)} is listed twice. List its files in one cell.")
        grid_paths[key] = [[path.parent / name for name in names] for names in (cell.train, cell.dev, cell.test)]
    return grid_paths


def _validate_table[T: BaseModel](schema: type[T], table: dict[str, Any], location: str) -> T:
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        problems = " ".join(format_validation_error(error, schema.model_fields))
        raise KbgateError(f"{location}: {problems} {_HINT}") from None
