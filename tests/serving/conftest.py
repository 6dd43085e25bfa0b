from tests.serving.fixtures import browser, kb, model, other_model, page, rows, trained  # noqa: F401
