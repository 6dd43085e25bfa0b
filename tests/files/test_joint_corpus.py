import pytest

from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.files.joint_corpus import read_grid

CELL = '[[cell]]\nlanguage = "zh"\ntask = "a"\n'


def test_toml_file_and_directory_yield_identical_cells(make_file, tmp_path):
    for name in ("zh/a/train.csv", "zh/a/train.tsv", "zh/a/dev.csv", "en/b/train.csv", "en/b/test.csv"):
        make_file(name, f"text,label\n{name},x\n")
    grid_file = make_file(
        "grid.toml",
        f'{CELL}train = ["zh/a/train.csv", "zh/a/train.tsv"]\ndev = "zh/a/dev.csv"\n'
        '[[cell]]\nlanguage = "en"\ntask = "b"\ntrain = "en/b/train.csv"\ntest = "en/b/test.csv"\n',
    )
    cells = read_grid(grid_file, TableOptions())
    assert cells == read_grid(tmp_path, TableOptions())
    assert [(str(cell), len(cell.train), len(cell.dev), len(cell.test)) for cell in cells] == [
        ("en/b", 1, 0, 1),
        ("zh/a", 2, 1, 0),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no cells"),
        ("[[cell]\n", "not valid TOML"),
        ("[[cells]]\n", r"cells is not a known key\. Did you mean cell\?"),
        ("[cell]\n", "cell: .* list"),
        ("cell = [1]\n", r"cell\.0: .* dictionary"),
        (f'{CELL}trian = "x"', r"cell 1: trian is not a known key\. Did you mean train\?"),
        ('[[cell]]\ntask = "a"\ntrain = "x"', "cell 1: language is missing"),
        ('[[cell]]\nlanguage = ""\ntask = "a"\ntrain = "x"', "cell 1: language: .* at least 1 character"),
        (f"{CELL}train = 3", r"cell 1: train\.0: .* string"),
        (CELL, "zh/a of .* has no train file"),
        (f'{CELL}train = "empty.csv"', "In the cell zh/a: .*empty.csv"),
        (f'{CELL}train = "x"\n' * 2, "cell 2: zh/a is listed twice"),
    ],
)
def test_invalid_grid_file_reports_cause_and_cell(make_file, content, message):
    make_file("empty.csv", "text,label\n")
    with pytest.raises(KbgateError, match=message):
        read_grid(make_file("grid.toml", content), TableOptions())
