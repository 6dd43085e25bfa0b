"""Table options, and the selection of a column by its role, header or number."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from kbgate.errors import KbgateError
from kbgate.files.formats.registry import FORMATS
from kbgate.formatting import format_list

# For each role: its primary headers, then fallback headers, which match only if no primary header is present.
ROLE_HEADERS = {
    "text": (
        "text query sentence utt utterance 文本 句子 语句 語句 问句 問句 テキスト 発話",
        "question message content example 问题 問題 内容 內容 语料 語料 话术 文 文章 質問 例文",
    ),
    "label": (
        "label intent category 意图 意圖 标签 標籤 类别 類別 分类 分類 ラベル 意図 インテント カテゴリ カテゴリー",
        "class domain topic intentname 领域 領域 ドメイン",
        "labels cats",
    ),
    "name": ("name 名称 名稱 名字 名前", "title entity entityname 标题 標題 实体 實體 实体名 タイトル"),
    "type": ("type 类型 類型 タイプ 種類 種別", "category kind entitytype 类别 類別 分类 分類 カテゴリ カテゴリー"),
    "aliases": ("aliases alias 别名 別名 别称 別称 エイリアス", "synonyms 同义词 同義詞 同義語"),
    "domain": ("domain domains 领域 領域 ドメイン", ""),
    "display": ("display 显示名 顯示名 表示名", ""),
}
# The roles that a table need not have. Their headers are common values too, such as "singer", so they never identify
# the header row.
OPTIONAL_ROLE_HEADERS = {
    "entities": ("entities", "spans annotated annotutt", "slots"),
    "id": ("id", "编号 編號 标识 標識 識別子 識別番号"),
    "popularity": (
        "popularity 热度 熱度 人气 人氣 流行度 人気 人気度",
        "plays playcount 播放量 播放数 播放數 播放次数 播放次數 再生回数 再生数",
        "weight 权重 權重 重み",
    ),
    "related": (
        "related artist artists singer singers album author authors director directors cast city "
        "相关 相關 关联 關聯 歌手 歌手名 艺人 藝人 艺术家 藝術家 演唱者 "
        "专辑 專輯 专辑名 專輯名 作者 导演 導演 演员 演員 主演 城市 "
        "関連 アーティスト アーティスト名 アルバム アルバム名 著者 監督 出演 出演者 キャスト 都市",
    ),
    "reading": (
        "reading 読み 読み方 読み仮名 よみ ヨミ よみがな ふりがな フリガナ 读音 讀音",
        "yomi furigana kana かな カナ",
    ),
}
_MAX_QUOTED_LENGTH = 40
_MAX_QUOTED_CELLS = 30
_MAX_HEADER_LENGTH = 200
_HEADER_TIERS = {
    role: [set(tier.split()) for tier in tiers] for role, tiers in (ROLE_HEADERS | OPTIONAL_ROLE_HEADERS).items()
}
_IGNORED_IN_HEADER = re.compile(r"\([^()]*\)$|[\s_\-*:#\u200b\ufeff]")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


@dataclass(frozen=True, slots=True)
class TableOptions:
    """Options for reading a table. An option that is None is detected from the file.

    A ``*_column`` is a header or a 1-based column number. ``rows`` is the dotted path of the rows in a JSON document,
    and ``split`` starts the names of the files to read in each intent's directory. If ``detect_columns`` is False, a
    name list's ID, popularity, related and reading columns are read only if they are named.
    """

    encoding: str | None = None
    sheet: str | None = None
    separator: str | None = None
    format: str | None = None
    header: bool | None = None
    rows: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    name_column: str | None = None
    type_column: str | None = None
    aliases_column: str | None = None
    domain_column: str | None = None
    display_column: str | None = None
    entities_column: str | None = None
    split: str | None = None
    id_column: str | None = None
    popularity_column: str | None = None
    related_columns: Sequence[str] = ()
    attribute_columns: Sequence[str] = ()
    reading_column: str | None = None
    detect_columns: bool | None = None

    def __post_init__(self) -> None:
        for name in ("related_columns", "attribute_columns"):
            columns = getattr(self, name) or ()
            object.__setattr__(self, name, (columns,) if isinstance(columns, str) else tuple(columns))
        if self.format not in (None, *FORMATS):
            raise KbgateError(f"format must be one of {', '.join(FORMATS)}, got {self.format!r}.")
        if self.separator is not None:
            separator = _SEPARATOR_NAMES.get(self.separator.lower(), self.separator)
            if len(separator) != 1 or separator in '"\r\n':
                raise KbgateError(f"separator must be 'tab' or one character (no quote or newline), got {separator!r}.")
            object.__setattr__(self, "separator", separator)

    def get_selector(self, role: str) -> ColumnSelector:
        """Return the selector for ``role``. A string that is not a role is a header or column number."""
        if role not in ROLE_HEADERS and role != "entities":
            return ColumnSelector(None, role)
        return ColumnSelector(role, getattr(self, f"{role}_column"))


@dataclass(frozen=True, slots=True)
class ColumnSelector:
    """Selects a column by ``identifier``, a header or number; if that is None, by the known headers of ``role``."""

    role: str | None
    identifier: str | None

    @property
    def column_number(self) -> int | None:
        """The 1-based column number, if ``identifier`` is numeric."""
        return int(self.identifier) if self.identifier and self.identifier.isdecimal() else None

    def match_headers(self, headers: Sequence[str]) -> list[str]:
        """Return the ``headers`` that match this selector."""
        if self.identifier in headers:
            return [str(self.identifier)]
        tiers = _HEADER_TIERS[str(self.role)] if self.identifier is None else [{_normalize_header(self.identifier)}]
        keys = [_normalize_header(header) for header in headers]
        for tier in tiers:
            if matches := [header for header, key in zip(headers, keys, strict=True) if key and key in tier]:
                return matches
        return []

    def find_header_cell(self, row: Sequence[str]) -> str | None:
        """Return the cell that identifies ``row`` as the header. With a column number, only that cell is tested."""
        if self.role in OPTIONAL_ROLE_HEADERS and self.identifier is None:
            return None
        if (number := self.column_number) is None:
            return next(iter(self.match_headers(row)), None)
        return ColumnSelector(self.role, None).find_header_cell(row[number - 1 : number]) if self.role else None

    def find_first_column(self, headers: Sequence[str]) -> str | None:
        """Return the first matching header, or None. Unlike ``find_column``, it never raises."""
        number = self.column_number or 0
        return next(iter(self.match_headers(headers) or headers[max(number - 1, 0) : number]), None)

    def find_column(self, headers: Sequence[str], file: str) -> str | None:
        """Return the single matching header, or None if there is no match and no ``identifier``."""
        matches = self.match_headers(headers)
        if len(matches) > 1:
            description = f"the {self.role or self.identifier} column"
            raise KbgateError(f"{file}: {description} is ambiguous: {format_cells(matches, ' or ')}. {self._hint}")
        if matches:
            return matches[0]
        if self.column_number and self.column_number <= len(headers):
            return headers[self.column_number - 1]
        if self.identifier is not None:
            raise self.make_missing_error(headers, file)
        return None

    def make_missing_error(self, headers: Sequence[str], file: str) -> KbgateError:
        """Return the error for a ``file`` whose ``headers`` do not include this column."""
        expected = f"{self.role} column" if self.identifier is None else f"column {self.identifier!r}"
        return KbgateError(f"{file} has no {expected}. It has {format_cells(headers) or 'no columns'}. {self._hint}")

    @property
    def _hint(self) -> str:
        return f"Select one{f' with --{self.role}-column' if self.role else ''}, by header or 1-based column number."


def format_cells(cells: Sequence[str], separator: str = ", ") -> str:
    """Quote, truncate and join ``cells`` for a message."""
    return format_list((repr(cell[:_MAX_QUOTED_LENGTH]) for cell in cells), _MAX_QUOTED_CELLS, separator=separator)


def _normalize_header(header: str) -> str:
    return _IGNORED_IN_HEADER.sub("", unicodedata.normalize("NFKC", header[:_MAX_HEADER_LENGTH]).strip().casefold())
