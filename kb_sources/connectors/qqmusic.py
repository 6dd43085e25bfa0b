"""Singers, songs and charts from QQ Music's private API. Requires ``opt_in = true``."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, Literal

import orjson
from pydantic import AliasChoices, AliasPath, BaseModel, Field, field_validator

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import FetchContext, NonEmptyStr, OneOrMore, select_aliases
from kbgate.kb_sources.http.client import HttpClient, Request, Response, parse_json_response
from kbgate.kb_sources.http.errors import RetryableError, parse_retry_after
from kbgate.kb_sources.web import Url, WebSource

PAGE_SIZE = 100
MIN_ROW_RATIO = 0.8  # of the reported total, which may include rows that are not available in every region
_NO_FILTER = -100
_RATE_LIMITED_CODE = 2001
_NO_MATCH_CODE = 104500
_ERROR_CAUSES = {2000: "requires a signature"} | dict.fromkeys((1000, 104400, 104401), "requires a login")
_LATIN_AND_CHINESE_NAME = re.compile(r"([ -~]*[A-Za-z.]) ?([\u4e00-\u9fff]{3,})")


class _TruncatedListError(KbgateError):
    """A list ended long before its reported total."""


class _Singer(BaseModel):
    id: str = Field(validation_alias=AliasChoices("id", "singer_mid"))
    singer_name: str
    other_name: str | None = None


class _SongArtist(BaseModel):
    name: str
    mid: str | None = None


class _Album(BaseModel):
    name: str = ""


class _Song(BaseModel):
    id: int
    name: str
    mid: str | None = None
    singer: list[_SongArtist] | None = None
    album: _Album | None = None


class _SongListItem(BaseModel):
    song: _Song = Field(alias="songInfo")


class _MusicChart(BaseModel):
    id: int = Field(alias="topId")


class _ChartGroup(BaseModel):
    toplist: list[_MusicChart]


class _SingerListResponse(BaseModel):
    singerlist: list[_Singer] | None
    total: int = 0


class _SongListResponse(BaseModel):
    items: list[_SongListItem] | None = Field(alias="songList")
    total: int = Field(alias="totalNum")


class _ChartListResponse(BaseModel):
    group: list[_ChartGroup]


class _ChartDetailResponse(BaseModel):
    songs: list[_Song] | None = Field(alias="songInfoList")
    total: int = Field(validation_alias=AliasChoices("total", AliasPath("data", "totalNum")))


class _ResponseEnvelope(BaseModel):
    code: int
    inner_code: int | None = Field(None, validation_alias=AliasPath("req_0", "code"))
    data: Any = Field(None, validation_alias=AliasPath("req_0", "data"))


class QqMusic(WebSource):
    """``kind = "qqmusic"``: facts of the types ``singer`` and ``song``."""

    opt_in: bool = Field(False, validate_default=True)
    read_list: Literal["singers", "songs", "charts"] = Field(alias="list")  # this field name is in stored hashes
    area: int = _NO_FILTER
    max_singers: int | None = Field(None, ge=1)
    max_songs: int | None = Field(None, ge=1)  # per singer or chart
    singers: OneOrMore[NonEmptyStr] | None = None
    charts: OneOrMore[int] | None = None
    url: Url = "https://u.y.qq.com/cgi-bin/musicu.fcg"
    rate: float = Field(0.5, gt=0)

    @field_validator("opt_in")
    @classmethod
    def _require_opt_in(cls, opt_in: bool) -> bool:
        if not opt_in:
            raise ValueError("this API is private and undocumented; if its terms allow your use, set opt_in = true")
        return opt_in

    def get_origin(self, base_directory: Path) -> str:
        return self.url

    def read(self, visit: FetchContext) -> Iterator[Fact]:
        try:
            with self.create_client(visit, [self.url]) as client:
                yield from self._fetch_facts(client)
        except _TruncatedListError:
            visit.crawl_cache_path.unlink(missing_ok=True)  # otherwise a rerun would replay the empty page
            raise

    def _fetch_facts(self, client: HttpClient) -> Iterator[Fact]:
        if self.read_list == "singers":
            for singer in self._fetch_singers(client):
                yield _build_singer_fact(singer.singer_name, singer.id, singer.other_name)
            return
        if self.read_list == "songs":
            singer_ids = self.singers or (singer.id for singer in self._fetch_singers(client))
            song_lists = (self._fetch_singer_songs(client, singer_id) for singer_id in singer_ids)
        else:
            chart_ids = self.charts or self._fetch_chart_ids(client)
            song_lists = (self._fetch_chart_songs(client, chart_id) for chart_id in chart_ids)
        for song in (song for songs in song_lists for song in islice(songs, self.max_songs)):
            singers = [_build_singer_fact(artist.name, artist.mid) for artist in song.singer or ()]
            related = [name for singer in singers for name in (singer.name, *singer.aliases)]
            related += [song.album.name] if song.album else []
            yield Fact(song.name, "song", id=song.mid or str(song.id), related=select_aliases(song.name, related))
            yield from singers

    def _fetch_singers(self, client: HttpClient) -> Iterator[_Singer]:
        def fetch_page(offset: int, page_number: int) -> tuple[list[_Singer], int]:
            filters = {"area": self.area, "sex": _NO_FILTER, "genre": _NO_FILTER, "index": _NO_FILTER}
            params = filters | {"sin": offset, "cur_page": page_number}
            endpoint = "music.musichallSinger.SingerList/GetSingerListIndex"
            result = self._call_api(client, endpoint, params, _SingerListResponse)
            return result.singerlist or [], result.total

        return islice(_fetch_all_pages(fetch_page), self.max_singers)

    def _fetch_singer_songs(self, client: HttpClient, singer_id: str) -> Iterator[_Song]:
        def fetch_page(offset: int, _page_number: int) -> tuple[list[_Song], int]:
            params = {"singerMid": singer_id, "order": 1, "begin": offset, "num": PAGE_SIZE}
            result = self._call_api(client, "musichall.song_list_server/GetSingerSongList", params, _SongListResponse)
            return [item.song for item in result.items or ()], result.total

        return _fetch_all_pages(fetch_page)

    def _fetch_chart_ids(self, client: HttpClient) -> list[int]:
        groups = self._call_api(client, "music.musicToplist.Toplist/GetAll", {}, _ChartListResponse).group
        return [chart.id for group in groups for chart in group.toplist]

    def _fetch_chart_songs(self, client: HttpClient, chart_id: int) -> Iterator[_Song]:
        def fetch_page(offset: int, _page_number: int) -> tuple[list[_Song], int]:
            params = {"topId": chart_id, "offset": offset, "num": PAGE_SIZE}
            result = self._call_api(client, "music.musicToplist.Toplist/GetDetail", params, _ChartDetailResponse)
            return result.songs or [], result.total

        return _fetch_all_pages(fetch_page, allow_empty=not self.charts)  # a chart of videos has a total but no songs

    def _call_api[T: BaseModel](self, client: HttpClient, endpoint: str, params: dict[str, Any], schema: type[T]) -> T:
        module, method = endpoint.split("/")
        body = {"comm": {"ct": 24, "cv": 0}, "req_0": {"module": module, "method": method, "param": params}}
        return client.fetch_result(Request(self.url, json=body), schema, partial(_unwrap_response, schema=schema))


def _unwrap_response[T: BaseModel](response: Response, schema: type[T]) -> T:
    """Return the payload of ``response`` as ``schema``. Errors have HTTP 200, so both envelope codes are checked."""
    envelope = parse_json_response(response, _ResponseEnvelope)
    code = envelope.code or envelope.inner_code
    if code == _RATE_LIMITED_CODE:
        raise RetryableError(f"returned code {code} (rate limit exceeded)", parse_retry_after(response.headers))
    if code not in (0, _NO_MATCH_CODE):
        cause = _ERROR_CAUSES.get(code or 0, "rejected the request")
        raise KbgateError(f"{cause} (code {code}). kbgate does not bypass this; use another source.")
    return parse_json_response(replace(response, body=orjson.dumps(envelope.data)), schema)


def _fetch_all_pages[Row: (_Singer, _Song)](
    fetch_page: Callable[[int, int], tuple[list[Row], int]], *, allow_empty: bool = False
) -> Iterator[Row]:
    """Yield distinct rows until the reported total is reached or a page has no new rows. Raise if that is too early."""
    seen_ids: set[str | int] = set()
    offset = total = 0
    for page_number in count(1):
        rows, page_total = fetch_page(offset, page_number)
        total = page_total or total  # an empty page may report 0
        new_rows = [row for row in rows if row.id not in seen_ids]
        seen_ids.update(row.id for row in new_rows)
        yield from new_rows
        offset += len(rows)  # page sizes vary
        if not new_rows or 0 < total <= offset:
            break
    if len(seen_ids) < MIN_ROW_RATIO * total and (seen_ids or not allow_empty):
        raise _TruncatedListError(
            f"QQ Music ended a list after {len(seen_ids):,} of its {total:,} rows. "
            "Retry later, or set max_singers or max_songs to read only the start of each list."
        )


def _build_singer_fact(full_name: str, singer_id: str | None, other_name: str | None = None) -> Fact:
    """Split a ``full_name`` such as ``Taylor Swift (泰勒·斯威夫特)`` or ``G.E.M. 邓紫棋`` into a name and aliases."""
    name, _, translation = full_name.partition(" (") if full_name.endswith(")") else (full_name, "", "")
    parts = match.groups() if (match := _LATIN_AND_CHINESE_NAME.fullmatch(name)) else ()
    return Fact(name, "singer", select_aliases(name, [translation[:-1], *parts, other_name or ""]), singer_id or None)
