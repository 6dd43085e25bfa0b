"""Training and inference on a GPU, against the same saved model on the CPU."""

import numpy as np
import pytest
import torch

from kbgate import Classifier, JointSettings, Linker, Settings
from kbgate.files.joint_corpus import Cell
from kbgate.training.saving import save_model
from kbgate.training.trainer import Trainer, create_single_cell
from tests import tiny
from tests.training.test_slots import build_span_examples

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

TEXTS = ["播放纸月亮", "从南昌到西宁的火车", "红烧肉怎么做", "明天天气怎么样"]


@pytest.mark.parametrize(
    ("settings_class", "values"),
    [
        (Settings, {"frozen_twin": True}),
        (Settings, {"quantize": False}),
        (Settings, {"preset": "paper"}),
        (Settings, {"preset": "paper", "encoder": "bilstm"}),
        (JointSettings, {}),
        (JointSettings, {"preset": "paper", "backbone": None, "lstm_width": 16}),
    ],
)
def test_model_trained_on_gpu_gives_same_results_on_gpu_and_cpu(trained, tmp_path, settings_class, values):
    common = {"backbone": trained.bert, "device": "cuda", "epochs": 2, "skip_easy_rows": False}
    cells = [create_single_cell(build_span_examples())]
    if settings_class is JointSettings:
        cells = [Cell("zh", "topic", build_span_examples()), Cell("en", "topic", tiny.build_examples("en"))]
    linker = Linker(tiny.build_kb(tmp_path / "kb.sqlite", ("zh", "en")))
    trainer = Trainer(cells, linker, settings_class(**common | values))
    save_model(trainer.fit(tmp_path / "checkpoints").model, tmp_path / "model", trainer.texts)

    on_gpu, on_cpu = (Classifier.load(tmp_path / "model", device=device) for device in ("cuda", "cpu"))
    assert on_gpu.model.neural.backend.device.type == "cuda"
    np.testing.assert_allclose(on_gpu.predict_proba(TEXTS), on_cpu.predict_proba(TEXTS), atol=0.03)
    gpu_spans, cpu_spans = (
        [(entity.text, entity.slot) for entity in classifier.parse(TEXTS[1]).entities]
        for classifier in (on_gpu, on_cpu)
    )
    assert gpu_spans == cpu_spans
