"""Sources that read files from paths or URLs, with checksums to detect unchanged files."""

import glob
import hashlib
import logging
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path, PurePosixPath
from typing import Annotated, Self
from urllib.parse import quote, unquote, urlsplit

import orjson
from pydantic import Field, StringConstraints, model_validator

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import FetchContext, NonEmptyStr, OneOrMore
from kbgate.kb_sources.http.client import HttpClient, Request
from kbgate.kb_sources.http.errors import NotFoundError
from kbgate.kb_sources.http.rate_limit import get_host
from kbgate.kb_sources.http.secrets import redact_secrets
from kbgate.kb_sources.web import Url, WebSource

GITHUB_RAW_URL = "https://raw.githubusercontent.com"
_SAMPLE_BYTES = 4096
_EXCERPT_CHARACTERS = 200
_MAX_SUFFIX_CHARACTERS = 40
_CLI_OPTION = re.compile(r"(?<= )--([a-z]+(?:-[a-z]+)*)")
_HTML_PREFIX = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*|<!--[^>]*>\s*)*<(?:!doctype\s+html|html|head|body|script|meta|title|h1|div)\b",
    re.IGNORECASE,
)
_ERROR_KEYS = {"error", "errors", "errno", "errcode", "error_code"}
_MESSAGE_KEYS = {"message", "msg", "errmsg", "detail"}

logger = logging.getLogger(__name__)
Sha256 = Annotated[str, StringConstraints(to_lower=True, pattern=r"^[0-9a-fA-F]{64}$")]


@dataclass(frozen=True)
class FileLocation:
    """The location of one file of a source."""

    key: str  # the key in the stored checksums; independent of the mirror
    url_or_path: str
    expected_sha256: str | None = None

    def matches_pin(self, checksums: Mapping[str, str]) -> bool:
        """Return True if the file is pinned to the SHA-256 in ``checksums``, so that no fetch is needed."""
        return self.expected_sha256 is not None and self.expected_sha256 == checksums.get("sha256")


@dataclass(frozen=True)
class Document:
    """A local file, and the URL or path that it came from."""

    path: Path
    origin: str


class FileSource(WebSource):
    """A source of one or more files. A subclass implements ``parse``."""

    path: OneOrMore[NonEmptyStr] | None = None
    url: OneOrMore[Url] | None = None
    sha256: Sha256 | None = None
    github: Annotated[str, StringConstraints(pattern=r"^[\w.-]+/[\w.-]+/[0-9a-f]{40}$")] | None = None
    files: dict[NonEmptyStr, Sha256] = Field(default_factory=dict)
    partial: bool = False  # whether a mirror may omit some of ``files``
    encoding: NonEmptyStr | None = None
    rate: float = Field(10.0, gt=0)
    max_mb: float = Field(2048, gt=0)

    @model_validator(mode="after")
    def _validate_location(self) -> Self:
        if [self.path, self.url, self.github].count(None) != 2:
            raise ValueError("set exactly one of path, url and github")
        if bool(self.github) != bool(self.files):
            raise ValueError("github and files must be set together; files maps each path to its SHA-256")
        if self.sha256 and len(self.path or self.url or ()) != 1:
            raise ValueError("sha256 requires a single path or url")
        return self

    @abstractmethod
    def parse(self, path: Path) -> Iterable[Fact]:
        """Return the facts in the file at ``path``."""

    def get_origin(self, base_directory: Path) -> str:
        origins = self.url or [str(base_directory / path) for path in self.path or ()] or [f"github:{self.github}"]
        return ", ".join(origins)

    def list_locations(self, context: FetchContext) -> list[FileLocation]:
        """Return the location of each file, with glob patterns expanded and ``context.mirror`` applied."""
        if self.github:
            root = f"{(context.mirror or GITHUB_RAW_URL).rstrip('/')}/{self.github}"
            escape = quote if get_host(root) else str
            return [FileLocation(path, f"{root}/{escape(path)}", sha256) for path, sha256 in self.files.items()]
        paths = (path for pattern in self.path or () for path in _expand_glob(context.base_directory, pattern))
        return [FileLocation(url_or_path, url_or_path, self.sha256) for url_or_path in self.url or paths]

    def read(self, visit: FetchContext) -> Iterable[Fact] | None:
        locations = self.list_locations(visit)
        if all(location.matches_pin(visit.previous_checksums.get(location.key, {})) for location in locations):
            return None
        policy = self.create_policy(visit, [location.url_or_path for location in locations])
        with HttpClient(policy, visit.hosts) as client:
            paths = self._fetch_changed_files(client, visit, locations)
            if _extract_digests(visit.checksums) == _extract_digests(visit.previous_checksums):
                return None
            # The source is replaced as a unit, so one changed file requires the unchanged files too.
            paths = {location: path or _fetch_file(client, visit, location, {}) for location, path in paths.items()}
        documents = [Document(path, location.url_or_path) for location, path in paths.items() if path]
        for document in documents:
            self.validate_document(document)
        return self.read_documents(documents, visit)

    def validate_document(self, document: Document) -> None:
        """Reject an HTML page or a JSON error, whether downloaded with HTTP 200 or saved to a path by a script."""
        with document.path.open("rb") as file:
            sample = file.read(_SAMPLE_BYTES)
        if _HTML_PREFIX.match(sample):
            raise KbgateError(
                f"{document.origin} is an HTML page, not a data file: possibly a block page, a CAPTCHA or a login. "
                'Use the URL of the file itself, or kind = "html" to extract names from a page.'
            )
        if is_json_error(sample):
            excerpt = redact_secrets(sample.decode("utf-8", "replace"))[:_EXCERPT_CHARACTERS]
            raise KbgateError(
                f"{document.origin} is an error response, not data: {excerpt!r}. Check the source, or retry later."
            )

    def read_documents(self, documents: list[Document], context: FetchContext) -> Iterator[Fact]:
        """Yield the facts of all ``documents``. A document with no facts is an error."""
        for document in documents:
            try:
                facts = iter(self.parse(document.path))
                if (first_fact := next(facts, None)) is None:
                    raise KbgateError(f"{document.path} contains no names. Check the file and the source's settings.")
                yield first_fact
                yield from facts
            except KbgateError as error:
                raise KbgateError(_rewrite_reader_error(str(error), document)) from error

    def _fetch_changed_files(
        self, client: HttpClient, context: FetchContext, locations: list[FileLocation]
    ) -> dict[FileLocation, Path | None]:
        paths, not_found_errors = {}, []
        for location in locations:
            previous = context.previous_checksums.get(location.key, {})
            try:
                paths[location] = _fetch_file(client, context, location, previous)
            except NotFoundError as error:
                if not (self.partial and context.mirror) or previous:
                    raise
                not_found_errors.append(error)
        if not paths:
            raise not_found_errors[0]
        if not_found_errors:
            logger.warning("%s: the mirror lacks %d of %d files.", self.name, len(not_found_errors), len(locations))
        return paths


def is_json_error(body: bytes) -> bool:
    """Return True if ``body`` is a JSON object with an error key set, or with a message key and no data."""
    try:
        payload = orjson.loads(body)
    except orjson.JSONDecodeError:
        return False
    if not isinstance(payload, dict):
        return False
    has_data = any(value and isinstance(value, list | dict) for value in payload.values())
    has_error = any(payload.get(key) not in (None, 0, "0", "", [], {}) for key in _ERROR_KEYS)
    return has_error or (not has_data and not _MESSAGE_KEYS.isdisjoint(payload))


def _rewrite_reader_error(message: str, document: Document) -> str:
    """In ``message``, replace the download path with ``document.origin``, and CLI options with manifest keys."""
    message = message.replace(str(document.path), document.origin)
    return _CLI_OPTION.sub(lambda match: match[1].replace("-", "_"), message)


def _expand_glob(directory: Path, pattern: str) -> list[str]:
    """Return the files in ``directory`` that match ``pattern``. A file with that literal name takes precedence."""
    path = Path(pattern).expanduser()
    matches = [] if (directory / path).exists() else glob.glob(str(path), root_dir=directory, recursive=True)  # noqa: PTH207
    return sorted(str(directory / name) for name in matches if (directory / name).is_file()) or [str(directory / path)]


def _fetch_file(
    client: HttpClient, context: FetchContext, location: FileLocation, previous: Mapping[str, str]
) -> Path | None:
    """Record the file's checksums and return its local path, or None if ``previous`` shows that it is unchanged."""
    if location.matches_pin(previous):
        context.checksums[location.key] = previous
        return None
    path, conditional_headers = Path(location.url_or_path), {}
    if get_host(url := location.url_or_path):
        path = _get_download_path(context.temporary_directory, url)
        request = Request(url, headers={name: value for name, value in previous.items() if name.startswith("If-")})
        if (response_headers := client.download_file(request, path)) is None:
            context.checksums[location.key] = previous
            return None
        conditional_headers = _build_conditional_headers(response_headers)
    elif not path.is_file():
        raise NotFoundError(f"There is no file at {path}. Check the source's path.")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if (expected := location.expected_sha256) and digest != expected:
        raise KbgateError(f"{url} has SHA-256 {digest}, expected {expected}. Check the server and the pinned hash.")
    context.checksums[location.key] = {"sha256": digest, **conditional_headers}
    return path


def _get_download_path(directory: Path, url: str) -> Path:
    """Return a path in ``directory`` that keeps the suffixes of ``url``, which readers use to detect the format."""
    suffixes = "".join(PurePosixPath(unquote(urlsplit(url).path)).suffixes[-2:])
    stem = hashlib.sha256(url.encode()).hexdigest()[:16]
    return directory / (stem + (suffixes[-_MAX_SUFFIX_CHARACTERS:] if suffixes.isprintable() else ""))


def _build_conditional_headers(response_headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers that make the next request for the same file conditional."""
    if "ETag" in response_headers:
        return {"If-None-Match": response_headers["ETag"]}
    try:
        # HTTP dates have one-second resolution, so a second change within the current second would go undetected.
        last_modified = response_headers["Last-Modified"]
        is_reliable = parsedate_to_datetime(last_modified) < parsedate_to_datetime(response_headers["Date"])
    except KeyError, TypeError, ValueError:
        return {}
    return {"If-Modified-Since": last_modified} if is_reliable else {}


def _extract_digests(checksums: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    return {key: file_checksums["sha256"] for key, file_checksums in checksums.items()}
