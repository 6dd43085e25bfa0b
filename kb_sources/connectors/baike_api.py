"""Baidu Baike's APIs, called with the user's key."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal
from urllib.parse import urljoin

from pydantic import BaseModel, Field

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import FetchContext, NonEmptyStr, OneOrMore, select_aliases
from kbgate.kb_sources.connectors.baike import DEFAULT_RATE, BaikeEntry, EntryTypeRules
from kbgate.kb_sources.connectors.infobox import NAME_FIELDS, RELATED_FIELDS, extract_infobox_values
from kbgate.kb_sources.documents import is_json_error
from kbgate.kb_sources.http.client import HttpClient, HttpPolicy, Request, Response, parse_json_response
from kbgate.kb_sources.http.errors import NotFoundError
from kbgate.kb_sources.http.secrets import read_secret
from kbgate.kb_sources.web import Url, WebSource

API_URLS = {
    "card": "https://baike.baidu.com/api/openapi/BaikeLemmaCardApi",
    "lemma": "https://appbuilder.baidu.com/v2/baike/lemma/get_content",
}
MAX_SENSES = 20

logger = logging.getLogger(__name__)


class _CardField(BaseModel):
    name: str
    value: list[str] | str


class _Card(BaseModel):
    id: int | None = Field(default=None, alias="newLemmaId")
    title: str = ""
    desc: str = ""
    card: list[_CardField] | None = None


class _Lemma(_Card):
    id: int | None = Field(default=None, alias="lemma_id")
    title: str = Field(default="", alias="lemma_title")
    desc: str = Field(default="", alias="lemma_desc")


class _LemmaResponse(BaseModel):
    result: _Lemma | None = None


class _LemmaListResponse(BaseModel):
    result: list[_Lemma] | None = None


class _ResponseStatus(BaseModel):
    errno: int | str | None = None
    code: int | str | None = None
    message: str | None = None
    errmsg: str | None = None


class BaikeApi(EntryTypeRules, WebSource):
    """``kind = "baike-api"``: the ID, aliases, related names and sense labels of each of ``terms``."""

    obeys_robots = False

    terms: OneOrMore[NonEmptyStr]
    key_env: NonEmptyStr
    api: Literal["card", "lemma"] = "lemma"
    url: Url | None = None
    rate: float = Field(DEFAULT_RATE, gt=0)

    def get_origin(self, base_directory: Path) -> str:
        return self.url or API_URLS[self.api]

    def create_policy(self, context: FetchContext, urls: Iterable[str]) -> HttpPolicy:
        policy, api_key = super().create_policy(context, urls), read_secret(self.key_env)
        if self.api == "card":
            return replace(policy, secret_params={**policy.secret_params, "appid": api_key})
        return replace(policy, secret_headers={**policy.secret_headers, "Authorization": f"Bearer {api_key}"})

    def read(self, visit: FetchContext) -> Iterator[Fact]:
        url = self.get_origin(visit.base_directory)
        lists_senses = self.api == "lemma" and bool(self.senses)  # each request counts against the key's quota
        with self.create_client(visit, [url]) as client:
            for term in self.terms:
                if self.api == "card":
                    request = Request(url, {"scope": 103, "format": "json", "bk_key": term, "bk_length": 600})
                else:
                    request = Request(url, {"search_type": "lemmaTitle", "search_key": term})
                entry = client.fetch_result(request, BaikeEntry, self._parse_card)
                if lists_senses and entry.title:
                    try:
                        entry = self._add_homonyms(client, urljoin(url, "get_list_by_title"), entry)
                    except NotFoundError as error:
                        logger.warning("%s: only default senses are read, because %s", self.name, error)
                        lists_senses = False
                yield from self.extract_facts(entry, term)

    def _add_homonyms(self, client: HttpClient, url: str, entry: BaikeEntry) -> BaikeEntry:
        request = Request(url, {"lemma_title": entry.title, "top_k": MAX_SENSES})
        lemmas = client.fetch_result(request, _LemmaListResponse, self._parse_lemma_list).result or ()
        homonyms = tuple((lemma.desc, lemma.id) for lemma in lemmas if lemma.title in ("", entry.title))
        return entry.model_copy(update={"homonyms": homonyms})

    def _parse_lemma_list(self, response: Response) -> _LemmaListResponse:
        if not (lemmas := parse_json_response(response, _LemmaListResponse)).result:
            self._raise_for_error(response)
        return lemmas

    def _parse_card(self, response: Response) -> BaikeEntry:
        if self.api == "card":
            card = parse_json_response(response, _Card)
        else:
            card = parse_json_response(response, _LemmaResponse).result or _Lemma()
        if not card.title:
            self._raise_for_error(response)
        infobox = [
            (field.name, field.value if isinstance(field.value, str) else "、".join(field.value))
            for field in card.card or ()
        ]
        return BaikeEntry(
            title=card.title,
            aliases=select_aliases(card.title, extract_infobox_values(infobox, NAME_FIELDS)),
            id=card.id,
            related=select_aliases(card.title, extract_infobox_values(infobox, RELATED_FIELDS)),
            senses=(card.desc,),
        )

    def _raise_for_error(self, response: Response) -> None:
        """Raise if ``response``, which has no entry, reports an error and not a missing entry."""
        status = parse_json_response(response, _ResponseStatus)
        codes = [str(code) for code in (status.errno, status.code) if code is not None]
        if any(code != "0" for code in codes) if codes else is_json_error(response.body):
            details = ", ".join(filter(None, [*(f"code {code}" for code in codes), status.message, status.errmsg]))
            raise KbgateError(f"rejected the request ({details or 'no code'}). Check the API key in {self.key_env}.")
