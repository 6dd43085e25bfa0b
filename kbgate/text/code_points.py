"""Operations on text as an array of code points."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type IndexArray = NDArray[np.int64]
type CodePoints = NDArray[np.uint32]


def encode_code_points(text: str) -> CodePoints:
    """Return the code points of ``text``, including lone surrogates."""
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def decode_code_points(code_points: CodePoints) -> str:
    """Return ``code_points`` as a string."""
    return str(code_points.data, "utf-32-le")


def expand_ranges(starts: IndexArray, lengths: IndexArray) -> IndexArray:
    """Return the concatenation of ``arange(start, start + length)`` for all ``starts`` and ``lengths``."""
    return np.arange(lengths.sum()) + (starts + lengths - lengths.cumsum()).repeat(lengths)


def splice_spans(
    code_points: CodePoints,
    is_kept: NDArray[np.bool_],
    starts: IndexArray,
    ends: IndexArray,
    replacements: Sequence[str],
) -> tuple[CodePoints, IndexArray, IndexArray]:
    """Keep the ``code_points`` where ``is_kept``, and insert ``replacements`` for the ascending ``starts``, ``ends``.

    ``is_kept`` must be false inside those spans. Return the result, and the source span of each of its code points.
    """
    source_starts = is_kept.nonzero()[0]
    if not replacements:
        return code_points[source_starts], source_starts, source_starts + 1
    lengths = np.fromiter(map(len, replacements), np.int64, len(replacements))
    inserted = source_starts.searchsorted(starts).repeat(lengths) + np.arange(lengths.sum())
    is_copied = np.ones(len(source_starts) + len(inserted), np.bool_)
    is_copied[inserted] = False
    output_starts = np.empty(len(is_copied), np.int64)
    output_starts[is_copied], output_starts[inserted] = source_starts, starts.repeat(lengths)
    output, output_ends = code_points.take(output_starts), output_starts + 1
    output[inserted], output_ends[inserted] = encode_code_points("".join(replacements)), ends.repeat(lengths)
    return output, output_starts, output_ends
