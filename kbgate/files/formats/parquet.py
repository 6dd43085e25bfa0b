"""Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pyarrow import ArrowException
from pyarrow.parquet import ParquetFile

from kbgate.errors import KbgateError
from kbgate.files.columns import ColumnSelector, TableOptions
from kbgate.files.row_batch import ROW_BATCH_SIZE, CellRowBatch, RowBlock, TableContents
from kbgate.files.streams import BUFFER_BYTES, ByteStream

_READ_ROWS = 125  # few, since a dictionary-encoded file does not state how long its texts are
_MAX_PENDING_BYTES = 4_000_000


def read_table(source: ByteStream, options: TableOptions, selectors: Sequence[ColumnSelector]) -> TableContents:
    """Read ``source`` one batch at a time. Line numbers are 1-based row numbers."""
    with _convert_errors(source.name):
        file = ParquetFile(source.get_seekable_source(), pre_buffer=False, buffer_size=BUFFER_BYTES)
        return TableContents(file.schema_arrow.names, _iter_blocks(file, source.name), row_count=file.metadata.num_rows)


def _iter_blocks(file: ParquetFile, name: str) -> Iterator[RowBlock]:
    with file, _convert_errors(name):
        line = 1
        for cells in _iter_row_lists(file):
            lines = range(line, line := line + len(cells))
            yield from CellRowBatch(name, file.schema_arrow.names, lines, cells).to_contents().blocks


def _iter_row_lists(file: ParquetFile) -> Iterator[list[tuple[Any, ...]]]:
    """Yield the rows of ``file`` in lists that end once they have a batch's row count or size."""
    cells: list[tuple[Any, ...]] = []
    byte_count = 0
    for batch in file.iter_batches(_READ_ROWS, use_threads=False):
        cells += zip(*(column.to_pylist() for column in batch.columns), strict=True)
        byte_count += batch.get_total_buffer_size()
        if len(cells) >= ROW_BATCH_SIZE or byte_count >= _MAX_PENDING_BYTES:
            yield cells
            cells, byte_count = [], 0
    yield cells


@contextmanager
def _convert_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (ArrowException, OSError, ValueError) as error:
        raise KbgateError(f"{name} is not a readable Parquet file ({error}). Export it again.") from error
