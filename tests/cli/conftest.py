from tests.serving.fixtures import kb, model, rows, trained  # noqa: F401
