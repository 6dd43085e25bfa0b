"""Input streams over a file or standard input: decompression, decoding, newline translation and size limits."""

import bz2
import codecs
import gzip
import io
import logging
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from kbgate import limits
from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError

logger = logging.getLogger(__name__)

STDIN = "-"
HEAD_BYTES = 200_000  # the amount that chardet examines
BLOCK_LENGTH = 65_536
BUFFER_BYTES = 1 << 20
_ENCODING_HINT = "Pass the file's --encoding, such as gb18030, big5, cp932 or cp1252."
# Restricting the candidates keeps chardet accurate on very short files.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("gb18030", "big5hkscs", "cp932", "euc_jis_2004", "cp1252"),
)
# Big5 files come from Windows, whose code page maps some punctuation differently.
_ENCODING_OVERRIDES = {"ascii": "utf-8", "utf-8-sig": "utf-8", "big5hkscs": "cp950"}
# Captures both ends of a run of ASCII. The middle is matched in pairs so that UTF-16 stays aligned.
_ASCII_RUN = re.compile(rb"([\t\n\r -~]{8})(?:[\t\n\r -~]{2})+([\t\n\r -~]{8})")
_GZIP_SIGNATURE = b"\x1f\x8b"
_BZIP2_SIGNATURES = tuple(b"BZh%d1AY&SY" % level for level in range(1, 10))

# No decoder yields a lone surrogate, so one can mark invalid bytes until their line number is known.
UNDECODABLE = "\udcff"
UNDECODABLE_MESSAGE = f"the bytes are not valid in the file's encoding. {_ENCODING_HINT}"
codecs.register_error("kbgate.mark", lambda error: (UNDECODABLE, error.end))


class ByteStream(io.RawIOBase):
    """A byte stream, possibly a pipe, whose ``head`` can be inspected without consuming it."""

    def __init__(self, name: str, read: Callable[[int], bytes], compressed: ByteStream | None = None) -> None:
        self.name = name
        self._compressed = compressed
        self._read = read
        self._byte_count = 0
        self.head = self._read_checked(HEAD_BYTES)
        self._unread_head = io.BytesIO(self.head)

    @property
    def position(self) -> int:
        """The number of bytes read from the file, before decompression."""
        return self._compressed.position if self._compressed else self._byte_count

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread_head.read(len(buffer)) or self._read_checked(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def get_seekable_source(self) -> Path | io.BytesIO:
        """Return the path of a regular, uncompressed file; otherwise an in-memory copy of the stream."""
        if self._compressed is None and Path(self.name).is_file():
            return Path(self.name).resolve()
        copy = io.BytesIO()
        while data := self.read(BUFFER_BYTES):
            if copy.write(data) and copy.tell() > limits.MAX_WORKBOOK_BYTES:
                raise KbgateError(f"{self.name} exceeds {limits.MAX_WORKBOOK_BYTES:,} bytes. Pass a plain file path.")
        return copy

    def _read_checked(self, size: int) -> bytes:
        try:
            data = self._read(size)
        except (OSError, EOFError, zlib.error) as error:
            raise KbgateError(f"{self.name} is corrupt or truncated ({error}). Get a complete copy.") from error
        self._byte_count += len(data)
        if self._byte_count > max(limits.EXPANSION_CHECK_MIN_BYTES, limits.MAX_EXPANSION_RATIO * self.position):
            raise KbgateError(
                f"{self.name} decompresses to over {limits.MAX_EXPANSION_RATIO} times its size, which is the limit. "
                "If you trust the file, decompress it first."
            )
        return data


class TextStream:
    """Decoded text with newlines translated to LF. Read it by line, by block, or whole."""

    def __init__(self, source: ByteStream, encoding: str | None = None) -> None:
        self.name = source.name
        self.encoding = encoding or _detect_encoding(source)
        try:
            self._stream = io.TextIOWrapper(io.BufferedReader(source), self.encoding, "kbgate.mark")
            self.head = self._stream.read(BLOCK_LENGTH).lstrip("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise KbgateError(f"Cannot read {self.name} as {self.encoding}: {error}. {_ENCODING_HINT}") from error

    def __iter__(self) -> Iterator[str]:
        for first_line, block in self.iter_blocks():
            self._check_decoded(block, first_line)
            yield from io.StringIO(block, newline="\n")

    def read(self, limit: int = limits.MAX_DOCUMENT_LENGTH) -> str:
        """Return the whole text. Raise ``KbgateError`` if it exceeds ``limit`` characters."""
        parts, length = [self.head], len(self.head)
        while length <= limit and (part := self._stream.read(BLOCK_LENGTH)):
            parts.append(part)
            length += len(part)
        if length > limit:
            raise KbgateError(f"{self.name} exceeds the limit of {limit:,} characters. Split it, or use JSON Lines.")
        text = "".join(parts)
        self._check_decoded(text, 1)
        return text

    def iter_blocks(self) -> Iterator[tuple[int, str]]:
        """Yield (first line number, block of complete lines). Invalid bytes appear as ``UNDECODABLE``."""
        line, block = 1, self.head
        while block:
            if not block.endswith("\n"):
                block += self._stream.readline(limits.MAX_LINE_LENGTH + 1)
                if len(block) - block.rfind("\n", 0, -1) - 1 - block.endswith("\n") > limits.MAX_LINE_LENGTH:
                    line += block.count("\n", 0, -1)
                    raise KbgateError(
                        f"{self.name}, line {line}: the line exceeds the limit of {limits.MAX_LINE_LENGTH:,} "
                        "characters. Put each row on its own line."
                    )
            yield line, block
            line += block.count("\n")
            block = self._stream.read(BLOCK_LENGTH)

    def _check_decoded(self, text: str, first_line: int) -> None:
        if (position := text.find(UNDECODABLE)) >= 0:
            line = first_line + text.count("\n", 0, position)
            raise KbgateError(f"{self.name}, line {line}: the bytes are not valid {self.encoding}. {_ENCODING_HINT}")


@contextmanager
def open_bytes(path: PathLike) -> Iterator[ByteStream]:
    """Open ``path``, or standard input for ``-``. Gzip and bzip2 are detected by signature and decompressed."""
    with ExitStack() as stack:
        name = get_display_name(path)
        stream = _get_stdin() if os.fspath(path) == STDIN else stack.enter_context(_open_file(Path(path)))
        source = ByteStream(name, stream.read)
        if source.head.startswith(_GZIP_SIGNATURE):
            source = ByteStream(name, stack.enter_context(gzip.open(io.BufferedReader(source))).read, source)
        elif source.head.startswith(_BZIP2_SIGNATURES):
            source = ByteStream(name, stack.enter_context(bz2.open(io.BufferedReader(source))).read, source)
        yield source


@contextmanager
def open_text(path: PathLike, encoding: str | None = None) -> Iterator[TextStream]:
    """Open ``path`` as text, decompressing it if needed. If ``encoding`` is None, it is detected."""
    with open_bytes(path) as source:
        yield TextStream(source, encoding)


def read_toml(path: PathLike, hint: str) -> dict[str, Any]:
    """Read the TOML file at ``path``. ``hint`` ends the message of a syntax error."""
    with open_text(path) as text:
        return parse_toml(text.read(), text.name, hint)


def parse_toml(text: str, file: str, hint: str) -> dict[str, Any]:
    """Parse ``text``. The message of a syntax error names ``file`` and ends with ``hint``."""
    import tomllib

    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise KbgateError(f"{file} is not valid TOML: {error}. {hint}") from None


def get_display_name(path: PathLike) -> str:
    """Return the name of the input ``path`` for use in messages."""
    return "standard input" if os.fspath(path) == STDIN else format_path(path)


def format_path(path: PathLike) -> str:
    """Return ``path`` as valid Unicode. A zip file from Windows can extract to names that are not UTF-8."""
    return os.fspath(path).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def get_suffix(name: str) -> str:
    """Return the lower-case suffix of ``name``, ignoring a final ``.gz`` or ``.bz2``."""
    return Path(name.lower().removesuffix(".gz").removesuffix(".bz2")).suffix


def _get_stdin() -> IO[bytes]:
    if sys.stdin is None:
        raise KbgateError("Standard input is closed. Pipe the rows in, or pass a file path.")
    return sys.stdin.buffer


def _open_file(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        raise KbgateError(f"Cannot read {path}: {error.strerror}. Pass the path of a readable file.") from error


def _detect_encoding(source: ByteStream) -> str:
    import chardet

    # A truncated sample may end inside a multi-byte character, which would lower the correct encoding's score.
    sample = source.head.rstrip(bytes(range(0x80, 0x100))) if len(source.head) == HEAD_BYTES else source.head
    # ASCII is the same in every candidate, and long runs of it bias detection from Chinese towards Latin encodings.
    sample = _ASCII_RUN.sub(rb"\1\2", sample)
    result = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8", compat_names=False)
    if (encoding := result["encoding"]) is None:
        raise KbgateError(f"{source.name} appears to be binary. If it is text, pass its --encoding.")
    encoding = _ENCODING_OVERRIDES.get(encoding, encoding)
    if encoding != "utf-8":
        logger.info("Reading %s as %s. If that is wrong, pass --encoding.", source.name, encoding)
    return encoding
