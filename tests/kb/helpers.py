"""Helpers that populate a knowledge base and list the names that it links."""

import gc
import os
import shutil
import signal
import sys
import traceback
import warnings
from pathlib import Path

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact, Redirect
from kbgate.kb.record_reader import RecordQuery, RecordReader
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker


def make_song_facts(*names):
    return [Fact(name, "song") for name in names]


def make_numbered_facts(count, stem="曲", type="song"):
    return [Fact(f"{stem}{number}号", type) for number in range(count)]


def import_facts(kb, facts, source="list", **options):
    with kb.change(f"import {source}") as change:
        return change.replace_source(source, facts, origin="test", **options)


def set_redirects(kb, owner="rules", from_pack=False, **domains):
    with kb.change("redirect") as change:
        change.replace_redirects(owner, [Redirect(*rule) for rule in domains.items()], from_pack)


def apply_edit(kb, method, *arguments):
    with kb.change(method) as change:
        return getattr(change, method)(*arguments)


def make_kb(directory, facts=()):
    kb = KnowledgeBase.open(directory / "kb.sqlite", create=True)
    if facts:
        import_facts(kb, facts)
    return kb


def link_names(kb, text):
    return [mention.text for mention in Linker(kb).link(text)]


def copy_format_1_kb(directory):
    """Copy a KB that kbgate 0.1.0 wrote, with 12 versions of imports, manual edits, settings and a rollback."""
    return KnowledgeBase.open(
        shutil.copy(Path(__file__).parent / "data" / "format-1-history.sqlite", directory / "kb.sqlite")
    )


def open_reader(kb):
    with kb.open_view() as view:
        return RecordReader(view, kb.path)


def find_ids(reader, key, *arguments, **options):
    return [record.id for record in reader.find_records([RecordQuery(key, *arguments, **options)])[0].records]


def fork_function(function, *arguments):
    """Call ``function`` in a child process, and return its ID. An error that the CLI handles gives status 2."""
    # Finalizing other tests' garbage in the child could wait forever for a thread that only the parent has.
    gc.freeze()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # other tests leave idle threads
        process_id = os.fork()
    if process_id:
        gc.unfreeze()
        return process_id
    signal.alarm(120)  # a deadlock fails the test instead of blocking the suite
    status = 1
    try:
        function(*arguments)
        status = 0
    except (KbgateError, OSError) as error:
        status = 2
        print(error, file=sys.stderr, flush=True)  # noqa: T201
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def wait_for_status(process_id):
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
