"""The table formats: the reader module of each, and how a file in that format is detected.

To add a format, add an entry here and a module that defines ``read_table(stream, options, selectors)``.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*(\{\s*["}]|"[^\n]*"\s*[,\]]|\]\s*\Z))')
_MULTIPLE_OBJECTS = re.compile(r"\s*\{[^\n]*\}[ \t]*\n\s*[^\s,\]}]|\s*\{[^\n]*\n\{[^\n]*\}[ \t]*\n")
_RASA_JSON_START = re.compile(r'\s*\{\s*"rasa_nlu_data"')
_YAML_MAPPING_START = re.compile(r"""(?:[ \t]*(?:[#%].*|---.*)?\n)*+["']?\w+["']?:\s""")
_RASA_NLU_LIST = re.compile(r"""^["']?nlu["']?:(?:\s|#.*)++-\s""", re.MULTILINE)
RASA_MARKDOWN_SECTION = re.compile(r"^[ \t]*##[ \t]*(?:intent|synonym|regex|lookup):.", re.MULTILINE)
_MARKDOWN_PREAMBLE = re.compile(r"(?:\s|<!--.*?-->|#[^\n]*)*+", re.DOTALL)
_CONLL_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".bmes")
_CONLL_SAMPLE_LINES = 200
CONLL_TAG = re.compile(r"O|NoLabel|(?P<prefix>[BIMELSU])[-_](?P<slot>.+)")
_FASTTEXT_START = re.compile(r"\s*(__label__|[^\n]*[ \t]__label__\S+[ \t]*(\n|\Z))")


class FileFormat(NamedTuple):
    """A reader ``module``, imported on first use, and a predicate on the stream's head and the file's suffix."""

    module: str
    detect: Callable[[Any, str], object] = lambda head, suffix: False
    is_binary: bool = False  # if True, the stream is a ByteStream; otherwise a TextStream


def _is_json_lines(head: str, suffix: str) -> bool:
    if _MULTIPLE_OBJECTS.match(head) and (suffix in (".json", ".jsonl") or _JSON_START.match(head)):
        return True
    return suffix in (".jsonl", ".ndjson") and not head.lstrip().startswith(("[", "{\n"))


def is_rasa_markdown(head: str, suffix: str) -> bool:
    """Return True if ``head`` has a Rasa section, preceded only by comments and headings unless it is a .md file."""
    if suffix in (".yml", ".yaml") or (section := RASA_MARKDOWN_SECTION.search(head)) is None:
        return False
    return suffix == ".md" or _MARKDOWN_PREAMBLE.fullmatch(head, 0, section.start()) is not None


def _is_rasa(head: str, suffix: str) -> bool:
    if suffix in (".yml", ".yaml") or _RASA_JSON_START.match(head) or is_rasa_markdown(head, suffix):
        return True
    # A quoted cell of a table may contain YAML, but then the file does not start with a YAML key.
    return bool(_YAML_MAPPING_START.match(head) and _RASA_NLU_LIST.search(head))


def _is_conll(head: str, suffix: str) -> bool:
    lines = head.split("\n", _CONLL_SAMPLE_LINES)[:-1]
    tags = {fields[-1] for fields in map(str.split, lines) if len(fields) > 1 and not fields[0].startswith("#")}
    is_tagged = len(tags) > 1 and not tags.isdisjoint(("O", "NoLabel")) and all(map(CONLL_TAG.fullmatch, tags))
    return is_tagged or suffix in _CONLL_SUFFIXES


# The keys are the values of --format. Binary formats are tried first, then text formats, each in this order.
FORMATS = {
    "csv": FileFormat("delimited"),
    "tsv": FileFormat("delimited"),
    "lines": FileFormat("delimited"),
    "rasa": FileFormat("rasa", _is_rasa),
    "jsonl": FileFormat("json_lines", _is_json_lines),
    "json": FileFormat("json", lambda head, suffix: suffix == ".json" or _JSON_START.match(head)),
    "fasttext": FileFormat("fasttext", lambda head, _: _FASTTEXT_START.match(head)),
    "conll": FileFormat("conll", _is_conll),
    "seq": FileFormat("sequences"),
    "mindmeld": FileFormat("mindmeld"),
    "xlsx": FileFormat("excel", lambda head, _: head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")), is_binary=True),
    "parquet": FileFormat(
        "parquet", lambda head, suffix: suffix == ".parquet" or head[:5] == b"PAR1\x15", is_binary=True
    ),
}
DEFAULT_FORMAT = FORMATS["csv"]  # its reader also detects other separators and plain lines
