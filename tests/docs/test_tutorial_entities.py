"""The record IDs that the tutorial promises."""


def test_tutorial_resolves_ids_by_popularity_and_relation(tutorial):
    assert "= 雾港来信 (song 1024)" in tutorial.get_output("--explain")
    assert tutorial.get_output("classifier.parse") == "singer 林小满 None\nsong 雾港来信 2048\n"
