"""Models that are trained once per test process. Tests must not modify them."""

from functools import cache, cached_property

import pytest

from kbgate.pipelines.train import train
from kbgate.training.settings import Settings
from tests import tiny


class TrainedModels:
    """The paths of the tiny Chinese corpus, its knowledge base, a backbone, and a model of each preset."""

    def __init__(self, directory):
        self.directory = directory
        self.corpus = tiny.write_corpus(directory / "train.csv")
        self.kb = tiny.build_kb(directory / "kb.sqlite").path

    @cached_property
    def bert(self):
        return str(tiny.save_bert(self.directory / "bert"))

    @cached_property
    def fast(self):
        return self._train_model(preset="fast")

    @cached_property
    def accurate(self):
        """Exported to ONNX. Every row is deferred to the network."""
        return self._train_model(preset="accurate", backbone=self.bert, epochs=2, skip_easy_rows=False)

    @cached_property
    def paper(self):
        """Has an LSTM, which is not exported, so it runs on the torch backend."""
        return self._train_model(preset="paper", backbone=self.bert, epochs=2, encoder="bilstm")

    def _train_model(self, **settings):
        return train(self.corpus, self.directory / settings["preset"], kb=self.kb, settings=Settings(**settings)).model


@cache
def _get_trained_models(directory):
    directory.mkdir()
    return TrainedModels(directory)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    # Cached separately, because pytest runs a fixture once for each conftest that imports it.
    return _get_trained_models(tmp_path_factory.getbasetemp() / "trained")
