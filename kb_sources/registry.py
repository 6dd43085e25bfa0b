"""The registry of source kinds: built-in connectors and the entry points of installed packages."""

from importlib.metadata import EntryPoint, entry_points

from kbgate.errors import KbgateError
from kbgate.kb_sources.base import Source

ENTRY_POINT_GROUP = "kbgate.sources"
_BUILT_IN_KINDS = {
    "baike": "baike:BaikePages",
    "baike-api": "baike_api:BaikeApi",
    "cndbpedia": "dumps:CnDbpediaDump",
    "html": "crawler:Crawler",
    "isa": "dumps:IsADump",
    "jieba": "word_lists:JiebaDictionary",
    "json": "tables:TableSource",
    "mediawiki": "mediawiki:MediaWikiCategory",
    "ownthink": "dumps:OwnThinkDump",
    "pattern": "word_lists:PatternSource",
    "qqmusic": "qqmusic:QqMusic",
    "rime": "word_lists:RimeDictionary",
    "scel": "word_lists:SogouDictionary",
    "table": "tables:TableSource",
    "thuocl": "word_lists:ThuoclList",
    "wikidata": "wikidata:WikidataQuery",
    "wikidata-dump": "wikidata_dump:WikidataDump",
}


def get_source_class(kind: object) -> type[Source]:
    """Return the class registered for ``kind``, importing only its module."""
    if isinstance(kind, str) and kind in _BUILT_IN_KINDS:
        return EntryPoint(kind, f"{__package__}.connectors.{_BUILT_IN_KINDS[kind]}", ENTRY_POINT_GROUP).load()
    plugins = {entry_point.name: entry_point for entry_point in entry_points(group=ENTRY_POINT_GROUP)}
    if not isinstance(kind, str) or kind not in plugins:
        cause = "is missing" if kind is None else f"{kind!r} is unknown"
        raise KbgateError(f"kind {cause}. Choose one of: {', '.join(sorted([*_BUILT_IN_KINDS, *plugins]))}.")
    try:
        source_class = plugins[kind].load()
    except Exception as error:
        raise KbgateError(
            f"kind {kind!r} failed to load: {error!r}. Reinstall the package that provides it."
        ) from error
    if not (isinstance(source_class, type) and issubclass(source_class, Source)):
        raise KbgateError(
            f"kind {kind!r} refers to {plugins[kind].value}. Set its entry point to a subclass of Source."
        )
    return source_class
