"""Kills and full disks during ``train``: the old or the new model loads, and a rerun leaves no temporary file."""

import os
import random
import signal
import time

import pytest

from kbgate import Classifier, Settings
from kbgate.pipelines.train import train
from tests import tiny
from tests.kb.helpers import fork_function, wait_for_status

resource = pytest.importorskip("resource")

TRIAL_COUNT = 4


def train_model(directory, label_count, file_size_limit=None):
    if file_size_limit is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    rows = tiny.build_examples(per_label=6)[: 6 * label_count]
    train(rows, directory / "model", settings=Settings(preset="fast"), overwrite=True)


def count_labels(directory):
    return len(Classifier.load(directory / "model").get_labels())


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_interrupted_training_leaves_old_or_new_model(tmp_path, fault):
    train_model(tmp_path, 2)
    start_time, rng = time.perf_counter(), random.Random(0)
    train_model(tmp_path, 2)
    duration, size = time.perf_counter() - start_time, max(path.stat().st_size for path in tmp_path.glob("model/*"))
    for trial in range(TRIAL_COUNT):
        fraction = (trial + rng.random()) / TRIAL_COUNT
        if fault == "kill":
            process_id = fork_function(train_model, tmp_path, 3)
            time.sleep(2 * fraction * duration)
            os.kill(process_id, signal.SIGKILL)
            wait_for_status(process_id)
            assert count_labels(tmp_path) in (2, 3)
        else:  # the first trial cannot even create the checkpoint directory
            assert wait_for_status(fork_function(train_model, tmp_path, 3, int(fraction * size) if trial else 0)) == 2
            assert count_labels(tmp_path) == 2
        train_model(tmp_path, 2)
        assert [path.name for path in tmp_path.iterdir()] == ["model"]
