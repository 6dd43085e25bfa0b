import os
import subprocess
import sys


def test_split_words_ignores_jieba_cache_and_logs_nothing(tmp_path):
    (tmp_path / "jieba.cache").write_bytes(b"junk")
    code = "from kbgate.text.segmentation import split_words; print(ascii(split_words('明天天气', 'zh')))"
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert (result.stdout.strip(), result.stderr) == (ascii(["zh:明天", "zh:天气"]), "")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"junk"]
