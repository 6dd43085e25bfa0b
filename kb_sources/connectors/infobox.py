"""The names in a Baidu Baike infobox, which the dumps derived from Baike share."""

import re
from collections.abc import Container, Iterable

NAME_FIELDS = frozenset({"中文名", "中文名称", "外文名", "外文名称", "别名", "别称", "简称", "其他名", "其他名称"})
RELATED_FIELDS = frozenset({"歌手", "演唱", "演唱者", "歌曲原唱", "专辑歌手", "所属专辑", "作者", "导演", "主演"})
_HTML_TAG = re.compile(r"<[^<>]*>")
_VALUE_SEPARATOR = re.compile(r"[、，；;]")


def extract_infobox_values(infobox: Iterable[tuple[str, str]], fields: Container[str]) -> list[str]:
    """Return the names in the ``fields`` of ``infobox``. A value may contain HTML links and several names."""
    values = [value for field, value in infobox if "".join(field.split()) in fields]
    return [name.strip("《》 ") for value in values for name in _VALUE_SEPARATOR.split(_HTML_TAG.sub("", value))]
