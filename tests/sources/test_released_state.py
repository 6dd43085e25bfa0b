"""State written by release 0.1.0 stays valid. The expected values here were produced by that release."""

import hashlib
import sqlite3
from contextlib import closing

import pytest

from kbgate.kb_sources.cnprobase import CnProbase
from kbgate.kb_sources.registry import get_source_class

WEB_FIELDS = (
    "split strip exclude min_length shorten name kind allow_shrink credit "
    "hosts rate timeout retries max_mb header_env query_env"
)
FILE_FIELDS = f"{WEB_FIELDS} path url sha256 github files partial encoding"
TABLE_FIELDS = f"{FILE_FIELDS} type name_column type_column aliases_column columns format separator header sheet rows"
RELEASED_FIELDS = {
    "baike": f"{FILE_FIELDS} type senses columns",
    "baike-api": f"{WEB_FIELDS} type senses columns terms key_env api url",
    "cndbpedia": f"{FILE_FIELDS} types mentions",
    "html": f"{WEB_FIELDS} url type select attribute next follow depth empty max_pages encoding",
    "isa": f"{FILE_FIELDS} types min_count",
    "jieba": f"{FILE_FIELDS} type",
    "json": TABLE_FIELDS,
    "mediawiki": f"{WEB_FIELDS} url category type depth variant",
    "ownthink": f"{FILE_FIELDS} types",
    "pattern": f"{FILE_FIELDS} pattern",
    "qqmusic": f"{WEB_FIELDS} opt_in read_list area max_singers max_songs singers charts url",
    "rime": f"{FILE_FIELDS} type",
    "scel": f"{FILE_FIELDS} type",
    "table": TABLE_FIELDS,
    "thuocl": f"{FILE_FIELDS} type",
    "wikidata": f"{WEB_FIELDS} type language classes property subclasses where page_size query variable url",
    "wikidata-dump": f"{FILE_FIELDS} language types properties",
}


@pytest.mark.parametrize("kind", RELEASED_FIELDS)
def test_hashed_fields_keep_their_names_and_order(kind):
    # The hash covers only the fields that a manifest sets, so new fields are allowed.
    expected = RELEASED_FIELDS[kind].split()
    assert [name for name in get_source_class(kind).model_fields if name in expected] == expected


def test_cnprobase_reads_released_cache_offline(tmp_path):
    url = "http://probase.example.com"
    cache_path = tmp_path / "cache/cnprobase/eaceff037d757099e77d705487583bff.sqlite"
    cache_path.parent.mkdir(parents=True)
    entries = [
        ("entitylinking/cutsegment", "放林小满", '{"status":"ok","entities":[[[1,4],"林小满（歌手）"]]}'),
        ("cnprobase/concept", "林小满（歌手）", '{"status":"ok","ret":[["歌手",40.0]]}'),
    ]
    with closing(sqlite3.connect(cache_path, autocommit=True)) as connection:
        connection.execute("CREATE TABLE replies_v1 (request BLOB PRIMARY KEY, reply TEXT, saved REAL)")
        for endpoint, query, response in entries:
            key = f"Request(url='{url}/api/{endpoint}', params={{'q': '{query}'}}, headers={{}}, json=None, form=None)"
            key_hash = hashlib.sha256(key.encode()).digest()
            connection.execute("INSERT INTO replies_v1 VALUES (?, ?, 0)", (key_hash, response))
    [[mention]] = CnProbase(url, offline=True).link_many(["放林小满"])
    assert (mention.text, mention.domains) == ("林小满", ("music",))
