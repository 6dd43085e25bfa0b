import hashlib
import json
import threading

import pytest

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb.store import KnowledgeBase
from kbgate.kb_sources import registry
from kbgate.linking.linker import Linker
from kbgate.pipelines.building import BuildOptions, build, refresh
from tests.sources.mock_site import MockResponse

REDIRECTS_TOML = '[redirects]\nsong = ["music"]\ndish = ["cookbook"]\n'


def make_song_lines(count):
    return "".join(f"第{number}首歌\n" for number in range(count))


class ManifestProject:
    """A manifest with two sources: songs from a mock server, and dishes from a file."""

    def __init__(self, directory, site):
        self.site = site
        self.manifest, self.kb_path, self.dishes_path = (
            directory / "kb.toml",
            directory / "kb.sqlite",
            directory / "dishes.txt",
        )
        self.serve_songs("纸月亮\n山海\n")
        self.dishes_path.write_text("红烧肉\n", "utf-8")
        self.song_source = (
            f'[[source]]\nname = "songs"\nkind = "table"\nurl = "{site.url}/songs"\ntype = "song"\nretries = 0\n'
        )
        self.dish_source = '[[source]]\nname = "dishes"\nkind = "table"\npath = "dishes.txt"\ntype = "dish"\n'
        self.write_manifest(self.dish_source + self.song_source)

    def write_manifest(self, sources):
        self.manifest.write_text(REDIRECTS_TOML + sources, "utf-8")

    def serve_songs(self, page):
        self.site.pages["/songs"] = page

    def run_build(self, overwrite=False, **options):
        return get_statuses(build(self.manifest, self.kb_path, BuildOptions(**options), overwrite=overwrite))

    def run_refresh(self, sources=(), **options):
        return get_statuses(refresh(self.kb_path, BuildOptions(**options), sources=sources))

    @property
    def kb(self):
        return KnowledgeBase.open(self.kb_path)

    @property
    def names(self):
        return {fact.name for fact in self.kb.iter_facts()}

    def read_kb_files(self):
        paths = [path for path in self.kb_path.parent.rglob("*") if "kb.sqlite" in str(path) and path.is_file()]
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def get_statuses(result):
    return {outcome.source: outcome.status for outcome in result.sources}


@pytest.fixture
def project(tmp_path, site):
    return ManifestProject(tmp_path, site)


@pytest.fixture
def built_project(project):
    assert project.run_build() == {"dishes": "changed", "songs": "changed"}
    return project


def test_refresh_adds_and_removes_names_without_manifest_file(built_project):
    built_project.manifest.unlink()
    built_project.serve_songs("纸月亮\n雾港来信\n")
    assert built_project.run_refresh() == {"dishes": "unchanged", "songs": "changed"}
    mentions = Linker(built_project.kb).link("放雾港来信和山海，做红烧肉")
    assert [(mention.text, mention.domains) for mention in mentions] == [
        ("雾港来信", ("music",)),
        ("红烧肉", ("cookbook",)),
    ]
    assert built_project.kb.version == 2


@pytest.mark.parametrize("page", ["纸月亮\n山海\n", "山海\r\n纸月亮\r\n山海"], ids=["same bytes", "same names"])
def test_refresh_of_unchanged_content_writes_nothing(built_project, page):
    before = built_project.read_kb_files()
    built_project.serve_songs(page)
    assert set(built_project.run_refresh().values()) == set(built_project.run_build().values()) == {"unchanged"}
    assert built_project.read_kb_files() == before


@pytest.mark.parametrize(
    ("validator", "condition"),
    [({"ETag": '"v1"'}, "If-None-Match"), ({"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}, "If-Modified-Since")],
)
def test_refresh_sends_conditional_request_unless_forced(project, site, validator, condition):
    project.serve_songs(
        lambda request: (
            MockResponse(status=304) if condition in request.headers else MockResponse("山海", headers=validator)
        )
    )
    project.run_build()
    assert project.run_refresh()["songs"] == project.run_refresh(force=True)["songs"] == "unchanged"
    assert [request.headers[condition] for request in site.requests] == [None, *validator.values(), None]


def test_refresh_of_multi_file_source_keeps_unchanged_file(project, site):
    site.pages["/old"] = lambda request: (
        MockResponse(status=304) if "If-None-Match" in request.headers else MockResponse("老歌", headers={"ETag": "1"})
    )
    project.write_manifest(
        project.song_source.replace(f'"{site.url}/songs"', f'["{site.url}/old", "{site.url}/songs"]')
    )
    project.run_build()
    project.serve_songs("新歌")
    project.run_refresh()
    assert project.names == {"老歌", "新歌"}


def test_sources_are_fetched_concurrently(project, other_site):
    barrier = threading.Barrier(2, timeout=20)

    def respond_after_barrier(_request):
        barrier.wait()
        return "山海"

    project.serve_songs(respond_after_barrier)
    other_site.pages["/songs"] = respond_after_barrier
    other = project.song_source.replace(project.site.url, other_site.url).replace('"songs"', '"more"')
    project.write_manifest(project.song_source + other)
    assert project.run_build() == {"songs": "changed", "more": "changed"}


def test_failed_source_keeps_its_names_while_others_update(built_project, kbgate):
    built_project.serve_songs("<html><title>安全验证</title></html>")
    built_project.dishes_path.write_text("凉面\n", "utf-8")
    process = kbgate("kb", "refresh", "--kb", built_project.kb_path, fails=True)
    assert "dishes: changed; names: 1 (1 added, 1 removed)\nsongs: failed; names: 2\n" in process.stdout
    assert f"songs: {built_project.site.url}/songs is an HTML page" in process.stderr
    assert built_project.names == {"纸月亮", "山海", "凉面"}


def test_build_creates_no_kb_if_all_sources_fail(project):
    project.serve_songs(MockResponse(status=500))
    project.dishes_path.unlink()
    with pytest.raises(KbgateError, match=r"(?s)2 of 2 sources failed.*no file at.*HTTP 500"):
        project.run_build()
    assert project.read_kb_files() == {}


def test_refresh_retries_pending_source_but_not_dropped_source(project):
    project.serve_songs(MockResponse(status=500))
    assert project.run_build() == {"dishes": "changed", "songs": "failed"}
    project.serve_songs("山海")
    assert project.run_refresh()["songs"] == "changed"
    with project.kb.change("drop") as change:
        change.drop_source("songs")
    assert project.run_refresh() == {"dishes": "unchanged"}


def test_truncated_feed_is_rejected_until_allow_shrink(project):
    project.serve_songs(make_song_lines(1000))
    project.run_build()
    project.serve_songs(make_song_lines(600))
    project.dishes_path.write_text("凉面\n", "utf-8")
    for _ in range(2):
        with pytest.raises(KbgateError, match=r"400 of 1,000 names.*--allow-shrink"):
            refresh(project.kb_path).raise_for_failures()
    assert len(project.names) == 1001
    assert project.run_refresh(allow_shrink=True)["songs"] == "changed"
    project.write_manifest(project.song_source + "allow_shrink = true\n")
    project.run_build()
    project.serve_songs(make_song_lines(10))
    project.run_refresh()
    assert len(project.names) == 10


def test_refresh_skips_rolled_back_content_unless_changed_or_forced(built_project):
    built_project.serve_songs("纸月亮\n打电话\n")
    built_project.run_refresh()
    with built_project.kb.change("undo") as change:
        change.roll_back()
    built_project.serve_songs("打电话\n纸月亮\n")
    assert built_project.run_refresh()["songs"] == "rolled back"
    assert "打电话" not in built_project.names
    assert built_project.run_refresh(force=True, dry_run=True)["songs"] == "changed"
    built_project.serve_songs("纸月亮\n雾港来信\n")
    assert built_project.run_refresh()["songs"] == "changed"


def test_refresh_of_selected_source_stores_no_checksum_on_dry_run(built_project, kbgate):
    built_project.serve_songs("雾港来信")
    built_project.dishes_path.write_text("凉面\n", "utf-8")
    before = built_project.read_kb_files()
    report = json.loads(
        kbgate("kb", "refresh", "--kb", built_project.kb_path, "--source", "songs", "--dry-run", "--json").stdout
    )
    songs = {"source": "songs", "status": "changed", "names": 1, "added": 1, "removed": 2, "error": None}
    assert report == {"sources": [songs], "changed": True, "version": None}
    assert built_project.read_kb_files() == before
    built_project.run_refresh(["songs"])
    assert built_project.names == {"雾港来信", "红烧肉"}
    with pytest.raises(KbgateError, match="Choose from: dishes, songs"):
        built_project.run_refresh(["song"])


def test_edited_manifest_takes_effect_on_rebuild(built_project, caplog):
    built_project.write_manifest(built_project.song_source + 'exclude = "山海"\n')
    assert set(built_project.run_refresh().values()) == {"unchanged"}
    assert "has changed since it was built" in caplog.text
    assert built_project.run_build() == {"songs": "changed", "dishes": "dropped"}
    assert built_project.names == {"纸月亮"}


def test_build_replaces_imported_source_only_with_overwrite(built_project):
    with built_project.kb.change("import") as change:
        change.replace_source("songs", [Fact("老歌", "song")], origin="old.csv")
    assert built_project.run_refresh() == {"dishes": "unchanged"}
    with pytest.raises(KbgateError, match=r"from old\.csv.*--overwrite"):
        built_project.run_build()
    assert built_project.run_build(overwrite=True)["songs"] == "changed"


def test_refresh_does_not_overwrite_concurrent_change(built_project):
    def respond_after_concurrent_change(_request):
        with built_project.kb.change("concurrent") as change:
            change.replace_source("songs", [Fact("最新", "song")], origin="new.csv")
        return "稍旧"

    built_project.serve_songs(respond_after_concurrent_change)
    assert built_project.run_refresh()["songs"] == "failed"
    assert built_project.names == {"最新", "红烧肉"}


def test_uninstalled_kind_fails_only_its_source(built_project, monkeypatch):
    built_project.write_manifest(built_project.song_source + built_project.dish_source.replace("table", "thuocl"))
    built_project.run_build()
    monkeypatch.delitem(registry._BUILT_IN_KINDS, "thuocl")
    built_project.serve_songs("雾港来信")
    assert built_project.run_refresh() == {"songs": "changed", "dishes": "failed"}


def test_api_key_is_not_stored_in_kb(project, site, monkeypatch):
    monkeypatch.setenv("FEED_KEY", "s3cret-key")
    project.write_manifest(project.song_source + 'query_env = { key = "FEED_KEY" }\n')
    project.run_build()
    assert site.requests[0].query == {"key": "s3cret-key"}
    assert not any(b"s3cret" in content for _, content in project.read_kb_files().values())


def test_pack_keeps_existing_user_types_linkable(tmp_path):
    kb = KnowledgeBase.open(tmp_path / "kb.sqlite", create=True)
    with kb.change("import") as change:
        change.replace_source("mine", [Fact("纸月亮", "song")], origin="mine.txt")
    build("cnprobase", kb)
    assert Linker(kb).link("纸月亮")[0].domains == ("song",)


def test_partial_source_allows_missing_files_but_not_previously_loaded_ones(project, site):
    checksums = {name: hashlib.sha256(name.encode()).hexdigest() for name in ("山海", "雾港")}
    repository = f"owner/lists/{'0' * 40}"
    source = f'[[source]]\nname = "s"\nkind = "table"\ntype = "song"\ngithub = "{repository}"\npartial = true\n'
    project.write_manifest(source + "".join(f'files."{name}" = "{checksum}"\n' for name, checksum in checksums.items()))
    site.pages[f"/{repository}/山海"] = "山海"
    project.run_build(mirror=site.url)
    assert project.names == {"山海"}
    site.pages = {f"/{repository}/雾港": "雾港"}
    assert project.run_refresh() == {"s": "failed"}
    site.pages[f"/{repository}/山海"] = "山海"
    project.run_refresh()
    assert project.names == {"山海", "雾港"}
    site.requests.clear()
    assert project.run_refresh() == {"s": "unchanged"}
    assert site.requests == []
