"""Rasa training data in YAML."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import yaml

from kbgate import limits
from kbgate.errors import KbgateError
from kbgate.files.formats.rasa_data import ITEM_KINDS, RasaData
from kbgate.files.row_batch import make_line_error

logger = logging.getLogger(__name__)

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # does not convert scalars such as `no` and `12:30`
# An escaped backslash, a surrogate pair, or one code point.
_ESCAPE = re.compile(r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}")
# These would change the line numbers or the structure of the YAML.
_KEPT_ESCAPED = re.compile(r'[\x00-\x1f"\\\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]')


def read_yaml(source: str, data: RasaData) -> None:
    """Add the nlu sections of ``source`` to ``data``. As in Rasa, an ASCII file has its Unicode escapes decoded."""
    _YamlReader(data).read(_ESCAPE.sub(_decode_escape, source) if source.isascii() else source)


def _decode_escape(match: re.Match[str]) -> str:
    try:
        text = match[0].encode().decode("raw_unicode_escape").encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        return match[0]
    return match[0] if _KEPT_ESCAPED.match(text) else text


class _YamlReader:
    """Traverses YAML nodes instead of loaded values, since only nodes have line numbers."""

    def __init__(self, data: RasaData) -> None:
        self.data = data
        self._visited: set[yaml.Node] = set()

    def read(self, source: str) -> None:
        try:
            self._check_nesting(source)
            documents = list(yaml.compose_all(source, _LOADER))
        except yaml.MarkedYAMLError as error:
            problem = f"this is not valid YAML ({error.problem}). Correct the syntax."
            raise self._make_error(error.problem_mark, problem) from error
        except yaml.YAMLError as error:
            raise KbgateError(f"{self.data.file} has an invalid YAML character: {error}. Remove it.") from error
        pairs = [pair for root in documents for pair in self._get_pairs(root)]
        sections = [value for key, value in pairs if key == "nlu"]
        self.data.ignored.update(f"{key} sections" for key, _ in pairs if key in ("responses", "stories", "rules"))
        if not sections:
            raise KbgateError(f"{self.data.file} has no nlu section. YAML is read only as Rasa training data.")
        for section in sections:
            if section.value and not isinstance(section, yaml.SequenceNode):
                raise self._make_error(section.start_mark, "nlu must be a list. Start each item with '- '.")
            for item in section.value:
                self._read_item(item)

    def _check_nesting(self, source: str) -> None:
        # libyaml's composer recurses without a depth limit, but its parser is iterative.
        depth = 0
        for event in yaml.parse(source, _LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > limits.MAX_NESTING:
                raise self._make_error(event.start_mark, f"nesting exceeds {limits.MAX_NESTING} levels. Flatten it.")

    def _read_item(self, item: yaml.Node) -> None:
        fields = dict(self._get_pairs(item))
        kind = next((kind for kind in ITEM_KINDS if kind in fields), None)
        if kind is None or not isinstance(fields[kind], yaml.ScalarNode):
            problem = "an nlu item must name an intent, lookup, synonym or regex. Check its spelling and indentation."
            raise self._make_error(item.start_mark, problem)
        if "metadata" in fields:
            self.data.ignored["metadata blocks"] += 1
        for line, text in self._iter_examples(fields["examples"]) if "examples" in fields else ():
            self.data.add_item(kind, fields[kind].value.strip(), line, text)

    def _iter_examples(self, node: yaml.Node) -> Iterator[tuple[int, str]]:
        self._mark_visited(node)
        if isinstance(node, yaml.ScalarNode):
            for offset, example in enumerate(map(str.strip, node.value.split("\n")), 1):
                line = node.start_mark.line + 1 + (offset if node.style == "|" else 0)
                if example.startswith("-"):
                    yield line, example[1:].strip()
                elif example and not example.startswith("#"):
                    self.data.ignored["example lines with no leading '-'"] += 1
                    message = "%s, line %d: the line does not start with '-', so it is skipped, as in Rasa."
                    logger.warning(message, self.data.file, line)
            return
        for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            text = (fields := dict(self._get_pairs(item))).get("text", item)
            if "metadata" in fields:
                self.data.ignored["metadata blocks"] += 1
            if not isinstance(text, yaml.ScalarNode):
                raise self._make_error(item.start_mark, "an example must be text. Write 'examples: |' above the list.")
            self._mark_visited(text)
            yield text.start_mark.line + 1, text.value.strip()

    def _get_pairs(self, node: yaml.Node) -> list[tuple[str, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            return []
        self._mark_visited(node)
        return [(key.value, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]

    def _mark_visited(self, node: yaml.Node) -> None:
        # With aliases, a small file could expand to billions of rows.
        if node in self._visited:
            raise self._make_error(node.start_mark, "a YAML alias reuses these examples. Copy them instead.")
        self._visited.add(node)

    def _make_error(self, mark: Any, problem: str) -> KbgateError:
        return make_line_error(self.data.file, mark.line + 1 if mark else 1, problem)
