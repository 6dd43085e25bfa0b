import pytest

from tests.files.serializers import write_file


@pytest.fixture
def make_file(tmp_path):
    """Return a function that writes ``content`` to ``tmp_path / name`` and returns that path."""
    return lambda name, content: write_file(tmp_path / name, content)
