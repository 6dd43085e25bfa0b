"""Word lists in the jieba, THUOCL, Rime and Sogou formats, or in any text format that a regex can parse."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import field_validator

from kbgate.errors import KbgateError
from kbgate.files.streams import TextStream, open_text
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import NonEmptyStr, select_aliases
from kbgate.kb_sources.documents import FileSource

ALIAS_GROUP = "alias"
MAX_SCEL_BYTES = 256 * 2**20
_SCEL_MAGIC = b"\x40\x15\x00\x00"
_SCEL_COUNTS_OFFSET = 0x120
_SCEL_SYLLABLES_OFFSET = 0x1540
_JIEBA_ENTRY = re.compile(r"(.+?)(?: [0-9]+)?(?: ([a-z]+))?")
_RIME_FIRST_COLUMN = re.compile(r"^columns:\s*(?:\[|-)\s*(\w+)", re.MULTILINE)


class JiebaDictionary(FileSource):
    """``kind = "jieba"``: a word, an optional frequency and an optional tag. Without ``type``, tags become types."""

    type: NonEmptyStr | None = None

    def parse(self, path: Path) -> Iterator[Fact]:
        with open_text(path, self.encoding) as stream:
            for line in stream:
                if match := _JIEBA_ENTRY.fullmatch(line.strip()):
                    yield Fact(match[1].strip(), self.type or match[2] or "word")


class ThuoclList(FileSource):
    """``kind = "thuocl"``: tab-separated lines with the word in the first field."""

    type: NonEmptyStr

    def select_lines(self, stream: TextStream) -> Iterable[str]:
        """Return the lines of ``stream`` that contain words."""
        return stream

    def parse(self, path: Path) -> Iterator[Fact]:
        with open_text(path, self.encoding) as stream:
            words = (line.partition("\t")[0].strip() for line in self.select_lines(stream))
            yield from (Fact(word, self.type) for word in words if word)


class RimeDictionary(ThuoclList):
    """``kind = "rime"``: a YAML header that ends with ``...``, then tab-separated word, code and weight."""

    def select_lines(self, stream: TextStream) -> Iterator[str]:
        if (match := _RIME_FIRST_COLUMN.search(stream.head)) and match[1] != "text":
            raise KbgateError(f"{stream.name} lists the column {match[1]} before text. Make text the first column.")
        lines = iter(stream)
        if not any(line.strip() == "..." for line in lines):
            raise KbgateError(f'{stream.name} has no Rime header ending in "...". For plain lines, use kind = "table".')
        comments_enabled = True
        for line in lines:
            if not (comments_enabled and line.startswith("#")):
                yield line
            elif line.strip() == "# no comment":
                comments_enabled = False


class PatternSource(FileSource):
    """``kind = "pattern"``. Each group name in ``pattern`` is a type, except ``alias``, which aliases the first."""

    pattern: re.Pattern[str]

    @field_validator("pattern")
    @classmethod
    def _require_type_group(cls, pattern: re.Pattern[str]) -> re.Pattern[str]:
        if not pattern.groupindex.keys() - {ALIAS_GROUP}:
            raise ValueError("must have a group whose name is a type, such as (?P<song>[^,]+)")
        return pattern

    def parse(self, path: Path) -> Iterator[Fact]:
        with open_text(path, self.encoding) as stream:
            for match in (match for line in stream for match in self.pattern.finditer(line.rstrip("\n"))):
                groups = match.groupdict("")
                aliases = [groups.pop(ALIAS_GROUP, "")]
                for type_, value in groups.items():
                    if name := value.strip():
                        yield Fact(name, type_, select_aliases(name, aliases))
                    aliases = []


class SogouDictionary(FileSource):
    """``kind = "scel"``: a Sogou cell dictionary, with little-endian integers and length-prefixed UTF-16LE text."""

    type: NonEmptyStr

    def parse(self, path: Path) -> Iterator[Fact]:
        return (Fact(word, self.type) for word in read_scel(path))


class _BinaryReader:
    def __init__(self, data: bytes, offset: int) -> None:
        self._data = data
        self._offset = offset

    def read_bytes(self, length: int) -> bytes:
        start, self._offset = self._offset, self._offset + length
        if self._offset > len(self._data):
            raise EOFError
        return self._data[start : self._offset]

    def read_uint(self, length: int = 2) -> int:
        return int.from_bytes(self.read_bytes(length), "little")

    def read_field(self) -> bytes:
        return self.read_bytes(self.read_uint())


def read_scel(path: Path) -> list[str]:
    """Return all words of the Sogou dictionary at ``path``. A truncated or corrupt file is an error."""
    if path.stat().st_size > MAX_SCEL_BYTES:
        raise KbgateError(f"{path} exceeds the .scel size limit of {MAX_SCEL_BYTES >> 20} MB. Check the file.")
    data = path.read_bytes()
    if not data.startswith(_SCEL_MAGIC) or len(data) < _SCEL_SYLLABLES_OFFSET:
        raise KbgateError(f"{path} does not start with a Sogou .scel header. Check the file, or download it again.")
    header = _BinaryReader(data, _SCEL_COUNTS_OFFSET)
    group_count, word_count = header.read_uint(4), header.read_uint(4)
    if not group_count:
        raise KbgateError(f"{path} has no word table, only unsupported sections. Export it as text.")
    words: list[str] = []
    try:
        words.extend(_read_scel_words(_BinaryReader(data, _SCEL_SYLLABLES_OFFSET), group_count))
    except EOFError:
        cause = f"is truncated: it ends after {len(words):,} of the {word_count:,} words that its header declares"
        raise KbgateError(f"{path} {cause}. Download it again.") from None
    except UnicodeDecodeError:
        raise KbgateError(f"{path} is corrupt at word {len(words) + 1:,}. Download it again.") from None
    if len(words) != word_count:
        raise KbgateError(f"{path} is corrupt: expected {word_count:,} words, got {len(words):,}. Download it again.")
    return words


def _read_scel_words(reader: _BinaryReader, group_count: int) -> Iterator[str]:
    # The syllable table has variable length, so it must be scanned to locate the word table.
    for _ in range(reader.read_uint(4)):
        reader.read_uint()  # syllable index
        reader.read_field()  # syllable text
    for _ in range(group_count):
        homophone_count = reader.read_uint()
        reader.read_field()  # syllable indexes
        for _ in range(homophone_count):
            yield reader.read_field().decode("utf-16-le")
            reader.read_field()  # extension data, possibly a frequency
