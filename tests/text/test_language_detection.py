import pytest

from kbgate import KbgateError
from kbgate.text.language_detection import infer_language


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("打开QQ", "zh"),
        ("Lunaをかけて", "ja"),
        ("天気予報", "ja"),
        ("你好嗎", "zh"),
        ("搜索鹿角甜酥", "zh"),
        ("play it", "en"),
        ("123", "en"),
    ],
)
def test_infer_language_uses_script(text, language):
    assert infer_language(text, ("en", "ja", "zh")) == language


@pytest.mark.parametrize(
    ("text", "languages", "candidates"), [("日本", "en ja zh", "ja, zh"), ("hola", "en es", "en, es")]
)
def test_infer_language_lists_candidates_for_ambiguous_script(text, languages, candidates):
    with pytest.raises(KbgateError, match=f"Pass --language with one of: {candidates}"):
        infer_language(text, languages.split())
