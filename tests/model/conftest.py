from tests.model.trained import trained  # noqa: F401
