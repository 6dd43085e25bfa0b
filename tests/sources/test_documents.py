import gzip

import pytest

from kbgate.errors import KbgateError


def test_saved_block_page_is_rejected(read_file):
    with pytest.raises(KbgateError, match="HTML page, not a data file"):
        read_file("table", "<html>\n<body>403 Forbidden</body>\n</html>", type="song")


def test_glob_reads_every_file_and_rejects_empty_file(read_source, tmp_path):
    (tmp_path / "a.txt").write_text("山海\t3\n", "utf-8")
    (tmp_path / "b.txt").write_bytes(gzip.compress("\ufeff小满 \t 9\r雾港\t2\r".encode()))
    assert read_source("thuocl", path="*.txt", type="x") == [("山海", "x"), ("小满", "x"), ("雾港", "x")]
    (tmp_path / "c.txt").write_text("\n")
    with pytest.raises(KbgateError, match=r"c\.txt contains no names"):
        read_source("thuocl", path="*.txt", type="x")
