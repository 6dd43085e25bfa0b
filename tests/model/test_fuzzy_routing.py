from kbgate import Classifier, Fact

MISHEARD_TEXT = "搜索雾港来心之歌"


def load_with_title(model, raw_type):
    classifier = Classifier.load(model)
    return classifier.with_linker(classifier.linker.with_names([Fact("雾港来信之歌", raw_type)]))


def test_default_preset_routes_misheard_title_by_its_type(trained):
    for raw_type, label in ("song", "music"), ("novel", "novel"):
        classifier = load_with_title(trained.accurate, raw_type)
        explanation = classifier.explain(MISHEARD_TEXT)
        [effect] = explanation.mentions
        assert explanation.prediction.label == classifier.predict(MISHEARD_TEXT).label == label
        assert (effect.mention.match, effect.mention.entities) == ("phonetic", ("雾港来信之歌",))
        assert effect.effect > 0
        assert (
            explanation.without_knowledge == Classifier.load(trained.accurate).explain(MISHEARD_TEXT).without_knowledge
        )


def test_fast_preset_ignores_misheard_title(trained):
    expected = Classifier.load(trained.fast).predict(MISHEARD_TEXT)
    assert load_with_title(trained.fast, "song").predict(MISHEARD_TEXT) == expected
