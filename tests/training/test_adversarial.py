import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from torch.nn.functional import cross_entropy

from kbgate import JointSettings, Linker
from kbgate.files.corpus import Example
from kbgate.files.joint_corpus import Cell
from kbgate.networks.layers import compute_masked_mean
from kbgate.training import adversarial, loop
from kbgate.training.hyperparameters import NETWORK
from kbgate.training.loop import CellBatch
from kbgate.training.trainer import Trainer

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def short_float32_epochs(monkeypatch):
    monkeypatch.setattr(loop, "create_autocast", lambda _: torch.autocast("cpu", enabled=False))
    monkeypatch.setattr(adversarial, "NETWORK", replace(NETWORK, sgd_min_epoch_steps=1))


def prepare_strategy(cells, **overrides):
    settings = JointSettings(preset="paper", word_width=8, lstm_width=12, dropout=0, device="cpu", **overrides)
    trainer = Trainer(cells, Linker(None), settings)
    splits = trainer.grid.split_cells(settings.seed)
    [strategy] = trainer.create_strategies(trainer.settings, np.any([split.train for split in splits.values()], axis=0))
    strategy.prepare_fit(
        {cell: [trainer.dataset.select(split.train)] for cell, split in splits.items()},
        {cell: trainer.dataset.select(split.validation) for cell, split in splits.items()},
    )
    return strategy


def test_step_applies_updates_of_equations_15_to_19(cells):
    alpha, beta, learning_rate, cell = 0.3, 0.7, 0.1, (2, 1)
    strategy = prepare_strategy(cells, alpha=alpha, beta=beta)
    strategy.max_gradient_norm = None
    indices, before = np.arange(0, 60, 6), copy.deepcopy(strategy.module)

    # The three losses, without gradient reversal.
    network = before.network
    token_ids, mask, *_ = strategy.train[cell].collate_rows(indices, CPU)
    h, u = network.encode_cell(token_ids, mask, *cell)
    task_discriminator = before.task_discriminators.heads[1]
    language_discriminator = before.language_discriminators.heads[1]
    l_o = cross_entropy(network.heads[1](u, mask), torch.from_numpy(strategy.train[cell].rows.labels[indices]))
    l_x = cross_entropy(task_discriminator(h, mask), torch.full((len(indices),), 1))
    l_y = cross_entropy(language_discriminator(u, mask), torch.full((len(indices),), 2))
    objectives = [
        (network.heads[1], l_o),
        (language_discriminator, beta * l_y),
        (network.task_encoders[1], l_o - beta * l_y),
        (task_discriminator, alpha * l_x),
        (network.language_encoders[2], l_o - alpha * l_x - beta * l_y),
        (network.backbone, l_o - alpha * l_x - beta * l_y),
    ]
    expected_gradients = {}
    for module, objective in objectives:
        weights = list(module.parameters())
        gradients = torch.autograd.grad(objective, weights, retain_graph=True)
        assert any(gradient.abs().max() > 1e-4 for gradient in gradients)
        expected_gradients.update(zip(weights, gradients, strict=True))

    strategy.run_step(CellBatch(cell, indices), rate_factor=1)
    for old, new in zip(before.parameters(), strategy.module.parameters(), strict=True):
        torch.testing.assert_close(new, old - learning_rate * expected_gradients.get(old, 0), atol=1e-7, rtol=1e-6)


def build_synthetic_cell(language, default_label):
    """Most texts contain their label. The others have ``default_label``, so the language is predictive."""
    rng = np.random.default_rng(default_label)
    fillers = [" ".join(f"w{word}" for word in rng.integers(12, size=2)) for _ in range(160)]
    rows = [(f"key{row % 4} {text}", row % 4) if row % 5 else (text, default_label) for row, text in enumerate(fillers)]
    return Cell(language, "topic", [Example(f"{text} {language}", str(label)) for text, label in rows])


def run_language_probe(beta, seed):
    """Return the accuracy of a linear probe for the language on the task states, and the task's accuracy."""
    cells = [build_synthetic_cell("aa", 0), build_synthetic_cell("bb", 1)]
    strategy = prepare_strategy(cells, alpha=0, beta=beta, learning_rate=0.5, seed=seed)
    strategy.get_rate_factor = lambda cell, epoch, progress: 1 - progress
    validation, strategy.validation = strategy.validation, {}  # disables early stopping
    strategy.run_epochs(30, seed)
    strategy.validation, states, languages = validation, [], []
    for cell, dataset in strategy.train.items():
        token_ids, mask, *_ = dataset.collate_rows(np.arange(len(dataset.rows)), CPU)
        with torch.no_grad():
            states += compute_masked_mean(strategy.network.encode_cell(token_ids, mask, *cell)[1], mask).tolist()
        languages += [cell[0]] * len(mask)
    return cross_val_score(LogisticRegression(), states, languages).mean(), strategy.run_validation()


def test_language_adversary_reduces_probe_accuracy():
    disabled, enabled = (np.mean([run_language_probe(beta, seed) for seed in range(3)], axis=0) for beta in (0, 0.3))
    assert enabled[0] < disabled[0] - 0.03
    assert min(disabled[1], enabled[1]) > 0.95


def test_rate_halves_only_for_cell_whose_validation_loss_increased(cells):
    strategy = prepare_strategy(cells)
    strategy.run_validation()
    strategy.validation_losses[0, 1][0] = 0.0
    strategy.run_validation()
    assert [strategy.get_rate_factor(cell, 2, 0.5) for cell in strategy.train] == [1, 0.5, 1, 1, 1]


def test_refit_replays_rate_schedule_of_first_fit(cells):
    strategy = prepare_strategy(cells[:1])
    strategy.validation_losses[0, 0] = [1.0, 2.0, 1.5, 3.0]
    strategy.prepare_fit({}, {})
    assert [strategy.get_rate_factor((0, 0), epoch, 0.5) for epoch in range(5)] == [1, 1, 0.5, 0.5, 0.25]


def test_small_grid_repeats_until_epoch_has_minimum_steps(cells, monkeypatch):
    strategy = prepare_strategy(cells[:1])
    batch_count = len(strategy.sample_batches(np.random.default_rng(0)))
    monkeypatch.setattr(adversarial, "NETWORK", replace(NETWORK, sgd_min_epoch_steps=2 * batch_count + 1))
    assert len(strategy.sample_batches(np.random.default_rng(0))) == 3 * batch_count


@pytest.mark.parametrize(("balance", "repeats"), [(0, 1), (1, 3)])
def test_balance_oversamples_small_cells(cells, balance, repeats):
    small_cell = Cell("zh", "topic", [row for row in cells[2].train if row.label != "telephone"][::4])
    strategy = prepare_strategy([cells[0], small_cell], balance=balance)
    batches = strategy.sample_batches(np.random.default_rng(0))
    row_count = sum(len(batch.indices) for batch in batches if batch.cell == (1, 0))
    assert row_count == repeats * len(strategy.train[1, 0].rows)
