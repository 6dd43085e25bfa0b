import json

import numpy as np
import pytest

from kbgate import Classifier, JointSettings, KbgateError, Settings
from kbgate.cli.app import app
from kbgate.pipelines.train import train
from kbgate.pipelines.train_joint import train_joint
from kbgate.training import loop
from kbgate.training.loop import TrainingStrategy
from tests import tiny

TEXTS = ["明天天气怎么样", "播放纸月亮", "搜索别的"]


@pytest.fixture
def epochs(monkeypatch):
    """Counts the epochs that start, and interrupts number ``epochs.interrupt_at``. Every epoch is checkpointed."""

    class EpochCounter:
        count, interrupt_at, last_epoch = 0, None, None

    counter, run_epochs = EpochCounter(), TrainingStrategy.run_epochs

    def run_counted_epochs(strategy, *arguments):
        def get_rate_factor(cell, epoch, progress):
            if epoch != counter.last_epoch:
                counter.count, counter.last_epoch = counter.count + 1, epoch
                if counter.count == counter.interrupt_at:
                    raise KeyboardInterrupt
            return type(strategy).get_rate_factor(strategy, cell, epoch, progress)

        counter.last_epoch, strategy.get_rate_factor = None, get_rate_factor
        return run_epochs(strategy, *arguments)

    monkeypatch.setattr(TrainingStrategy, "run_epochs", run_counted_epochs)
    monkeypatch.setattr(loop, "MIN_CHECKPOINT_STEPS", 1)
    return counter


def predict_probabilities(model):
    classifier = Classifier.load(model)
    batches = classifier.predict_batch(classifier.linker.link_batch(TEXTS))
    return np.hstack([batch.probabilities for batch in batches.values()])


def assert_resume_equals_uninterrupted_run(run_training, settings, epochs, interrupt_at, directory):
    expected = predict_probabilities(run_training(directory / "expected", settings=settings).model)
    epoch_count, epochs.count, epochs.interrupt_at = epochs.count, 0, interrupt_at
    output = directory / "resumed"
    with pytest.raises(KeyboardInterrupt):
        run_training(output, settings=settings)
    assert not output.exists()
    with pytest.raises(KbgateError, match="Pass --resume"):
        run_training(output, settings=settings)
    with pytest.raises(KbgateError, match="settings have changed"):
        run_training(output, settings=settings.with_overrides(seed=1), resume=True)
    run_training(output, settings=settings, resume=True)
    np.testing.assert_array_equal(predict_probabilities(output), expected)
    assert epochs.count == epoch_count + 1  # only the interrupted epoch is repeated
    assert sorted(path.name for path in directory.iterdir()) == ["expected", "resumed"]


@pytest.mark.parametrize(
    ("overrides", "interrupt_at"),
    [
        pytest.param({"frozen_twin": True}, 4, id="second member's fit"),
        pytest.param({}, 4, id="averaged refit"),
        pytest.param({"preset": "paper", "patience": 2}, 2, id="early stopping"),
    ],
)
def test_resumed_train_equals_uninterrupted_run(trained, tmp_path, epochs, overrides, interrupt_at):
    def run_training(output, **options):
        return train(trained.corpus, output, kb=trained.kb, **options)

    settings = Settings(backbone=trained.bert, epochs=2, skip_easy_rows=False, quantize=False, **overrides)
    assert_resume_equals_uninterrupted_run(run_training, settings, epochs, interrupt_at, tmp_path)


def test_resumed_train_joint_equals_uninterrupted_run(grid_directory, trained, tmp_path, epochs):
    def run_training(output, **options):
        return train_joint(grid_directory, output, kb=trained.kb, **options)

    settings = JointSettings(preset="paper", word_width=8, lstm_width=8, epochs=3)
    assert_resume_equals_uninterrupted_run(run_training, settings, epochs, 3, tmp_path)


def test_train_command_resumes_only_with_unchanged_rows(trained, tmp_path, epochs, caplog, capsys):
    corpus, epochs.interrupt_at = tiny.write_corpus(tmp_path / "train.csv"), 2
    with pytest.raises(KeyboardInterrupt):
        train(corpus, tmp_path / "model", settings=Settings(backbone=trained.bert, epochs=2))
    assert "Add --resume" in caplog.text
    options = ["-o", str(tmp_path / "model"), "--backbone", trained.bert, "--epochs", "2", "--resume", "--json"]
    changed_corpus = tiny.write_corpus(tmp_path / "changed.csv", tiny.build_examples()[1:])
    with pytest.raises(KbgateError, match="Cannot resume"):
        train(changed_corpus, tmp_path / "model", settings=Settings(backbone=trained.bert, epochs=2), resume=True)
    app(["train", str(corpus), *options], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["rows"] == len(tiny.build_examples())
    assert epochs.count == 2 + 2 + 1  # the fit, the refit and the interrupted epoch


def test_short_epochs_share_checkpoint(trained, tmp_path, monkeypatch):
    saved_epochs = []
    monkeypatch.setattr(TrainingStrategy, "_save_checkpoint", lambda _, state, path: saved_epochs.append(state.epoch))
    monkeypatch.setattr(loop, "MIN_CHECKPOINT_STEPS", 2)
    settings = Settings(preset="paper", backbone=trained.bert, encoder="bilstm", epochs=3, batch_size=1_000)
    train(trained.corpus, tmp_path / "model", settings=settings)
    assert saved_epochs == [2, 3, 2, 3]


def test_resume_without_checkpoint_starts_from_beginning(trained, tmp_path, caplog):
    with caplog.at_level("INFO"):
        train(trained.corpus, tmp_path / "model", settings=Settings(preset="fast"), resume=True)
    assert "starts from the beginning" in caplog.text
    with pytest.raises(KbgateError, match="--overwrite"):
        train(trained.corpus, tmp_path / "model", settings=Settings(preset="fast"), resume=True)


def test_train_preserves_unrelated_directory_at_checkpoint_path(trained, tmp_path):
    user_file = tiny.write_corpus(tmp_path / "model.checkpoints" / "notes.csv")
    with pytest.raises(KbgateError, match="is not a checkpoint directory"):
        train(trained.corpus, tmp_path / "model", settings=Settings(preset="fast"), overwrite=True)
    assert user_file.exists()
