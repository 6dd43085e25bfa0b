import pytest

from kbgate.errors import KbgateError
from kbgate.kb.facts import Redirect
from kbgate.kb_sources.base import FetchContext
from kbgate.kb_sources.manifest import PACKS_DIRECTORY, list_packs, load_manifest, parse_manifest

SONGS_SOURCE = '[[source]]\nname = "songs"\nkind = "table"\npath = "songs.txt"\n'
PLUGIN_CODE = """
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import Source

class Rooms(Source):
    floors: int

    def read(self, visit):
        return [Fact(f"Room {floor}01", "room") for floor in range(1, self.floors + 1)]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_manifest_with_crlf_yields_sources_and_redirects(tmp_path, encoding):
    text = SONGS_SOURCE + '[redirects]\nsong = ["music", "video"]\n"菜" = "cookbook"\n[display]\nmusic = "音乐"\n'
    (tmp_path / "kb.toml").write_text(text, encoding, newline="\r\n")
    manifest = load_manifest(tmp_path / "kb.toml")
    assert [source.name for source in manifest.sources] == ["songs"]
    assert manifest.redirects == (
        Redirect("song", "music", "音乐"),
        Redirect("song", "video"),
        Redirect("菜", "cookbook"),
    )
    assert (manifest.base_directory, manifest.is_pack) == (tmp_path, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name = ", "not valid TOML"),
        ("", "no [[source]]"),
        (SONGS_SOURCE + 'tpye = "song"', "source 'songs': tpye is not a known key. Did you mean type?"),
        (SONGS_SOURCE.replace("table", "tabel"), "kind 'tabel' is unknown. Choose one of: baike,"),
        (SONGS_SOURCE.replace("table", "scel"), "source 'songs': type is missing"),
        (SONGS_SOURCE.replace("[[source]]", "[source]"), "two brackets"),
        (SONGS_SOURCE.replace("source", "sources"), "Did you mean source?"),
        (SONGS_SOURCE + 'url = "https://example.org/a"', "exactly one of path, url and github"),
        (SONGS_SOURCE + 'split = "("', "split: Input should be a valid regular expression"),
        (SONGS_SOURCE + 'format = "pdf"', "parquet, got 'pdf'"),
        (SONGS_SOURCE + "rate = 0", "rate: Input should be greater than 0"),
        (SONGS_SOURCE.replace('path = "', 'url = "https://example.org/?apikey='), "add query_env = { apikey ="),
        (SONGS_SOURCE * 2, "duplicate name"),
        (SONGS_SOURCE + "[redirects]\nsong = []", "redirects.song"),
        ('[[source]]\nkind = "html"\nselect = "li["', "select: 'li[' is not a supported CSS selector"),
        ('[[source]]\nname = "qq"\nkind = "qqmusic"\nlist = "charts"', "set opt_in = true"),
    ],
)
def test_validation_error_names_key_and_hint(text, message):
    with pytest.raises(KbgateError) as error_info:
        parse_manifest(text, "/kb.toml")
    assert message in str(error_info.value)


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_non_utf8_manifest_is_rejected(tmp_path, encoding):
    (tmp_path / "kb.toml").write_text(SONGS_SOURCE + 'type = "歌曲"', encoding)
    with pytest.raises(KbgateError, match="Save it again as UTF-8"):
        load_manifest(tmp_path / "kb.toml")


def test_all_errors_are_reported_without_echoing_password():
    text = SONGS_SOURCE + 'color = 1\n[[source]]\nname = "b"\nkind = "table"\nurl = "https://me:hunter2@example.org/a"'
    with pytest.raises(KbgateError, match=r"(?s)'songs': color.*'b': url: .*no password") as error_info:
        parse_manifest(text, "/kb.toml")
    assert "hunter2" not in str(error_info.value)


def test_entry_point_registers_source_kind(tmp_path, monkeypatch):
    (tmp_path / "hotel.py").write_text(PLUGIN_CODE)
    (tmp_path / "hotel-1.0.dist-info").mkdir()
    (tmp_path / "hotel-1.0.dist-info/METADATA").write_text("Name: hotel\nVersion: 1.0\n")
    (tmp_path / "hotel-1.0.dist-info/entry_points.txt").write_text("[kbgate.sources]\nrooms = hotel:Rooms\n")
    monkeypatch.syspath_prepend(tmp_path)
    [source] = parse_manifest('[[source]]\nname = "r"\nkind = "rooms"\nfloors = 2', "/kb.toml").sources
    assert [fact.name for fact in source.read(None)] == ["Room 101", "Room 201"]


@pytest.mark.parametrize("name", list_packs())
def test_pack_has_credits_and_display_texts(name):
    pack = load_manifest(name)
    assert pack.is_pack
    assert all(source.credit for source in pack.sources)
    assert pack.redirects
    assert all(rule.display for rule in pack.redirects)


def test_pinned_files_use_github_unless_mirror_is_set(tmp_path):
    [source] = load_manifest("ja").sources
    [default] = source.list_locations(FetchContext(tmp_path, tmp_path, tmp_path))
    [mirrored] = source.list_locations(FetchContext(tmp_path, tmp_path, tmp_path, mirror="https://example.org/gh/"))
    assert default.url_or_path.startswith("https://raw.githubusercontent.com/code4fukui/localgovjp/")
    assert mirrored.url_or_path == default.url_or_path.replace("raw.githubusercontent.com", "example.org/gh")


def test_example_manifest_is_valid_after_opt_in():
    example = PACKS_DIRECTORY / "baike-qqmusic.example.toml"
    with pytest.raises(KbgateError, match="opt_in"):
        load_manifest(example)
    text = example.read_text("utf-8").replace("opt_in = false", "opt_in = true")
    assert {source.kind for source in parse_manifest(text, str(example)).sources} == {"baike", "baike-api", "qqmusic"}
