from dataclasses import replace

import pytest

from kbgate import JointSettings, KbgateError, Linker
from kbgate.files.corpus import Example
from kbgate.files.joint_corpus import Cell
from kbgate.training.trainer import Trainer
from tests import tiny


def create_trainer(cells, **settings):
    return Trainer(cells, Linker(None), JointSettings(preset="paper", **settings))


def test_discriminators_cover_only_existing_cells(cells, caplog):
    trainer = create_trainer(cells)
    assert (trainer.grid.languages, list(trainer.grid.labels)) == (("en", "ja", "zh"), ["act", "topic"])
    assert trainer.discriminator_classes == {"task": {0: [0, 1], 2: [0, 1]}, "language": {0: [0, 2], 1: [0, 1, 2]}}
    assert "en/topic has no training rows for 'telephone'" in caplog.text


def test_trainer_rejects_labels_that_differ_between_languages(cells):
    translated = replace(cells[2], train=[replace(row, label=row.label.upper()) for row in cells[2].train])
    with pytest.raises(KbgateError, match="labels of en/topic differ from those of zh/topic, which has no 'cookbook'"):
        create_trainer([cells[0], translated])


def test_trainer_reports_and_excludes_test_rows_of_another_cell(cells, caplog):
    leaked = Example("明天會下雨嗎", "weather", "topic.csv", 9)
    topic = replace(cells[2], train=[*cells[2].train, leaked])
    act = replace(cells[4], test=[Example("明天会下雨吗", "ask", "act-test.csv", 3)])
    grid = create_trainer([topic, act], beta=0).grid
    split = grid.split_cells(seed=0)[0, 1]
    assert "topic.csv, line 9, which is also act-test.csv, line 3" in caplog.text
    assert grid.dataset.select(split.train | split.refit).texts == [row.text for row in cells[2].train]


def test_trainer_rejects_cell_that_mostly_leaks(cells):
    with pytest.raises(KbgateError, match="of zh/topic are dev or test rows of another cell"):
        create_trainer([cells[2], replace(cells[4], test=cells[2].train)])


def test_tasks_with_identical_texts_share_validation_rows_and_have_no_adversary(caplog):
    rows = tiny.build_examples()
    cells = [
        Cell("zh", "topic", rows),
        Cell("zh", "length", [replace(row, label=str(len(row.text) > 6)) for row in rows]),
    ]
    with caplog.at_level("INFO"):
        trainer = create_trainer(cells)
    assert trainer.discriminator_classes["task"] == {}
    assert "--alpha has no adversary to train" in caplog.text
    first, second = (trainer.dataset.select(split.validation) for split in trainer.grid.split_cells(seed=0).values())
    assert first.texts == second.texts != []
    with pytest.raises(KbgateError, match=r"--alpha has no adversary to train.*Pass --alpha 0"):
        create_trainer(cells, alpha=0.1)


def test_language_adversary_requires_two_languages(cells):
    with pytest.raises(KbgateError, match="no task has two languages"):
        create_trainer([cells[2], cells[4]], beta=0.1)
