"""The inference-only install. `python -m benchmarks.serving_install` creates and measures a real one."""

import os
import sys

import pytest
from packaging.requirements import Requirement

from kbgate.errors import SERVING_OMITTED_PACKAGES, KbgateError
from kbgate.model import backends
from tests.project.source_tree import PYPROJECT


@pytest.fixture
def graph_directory(tmp_path):
    """A directory with an ONNX graph that returns its type vectors."""
    from onnx import TensorProto, helper, save

    types, logits = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("types", "logits"))
    graph = helper.make_graph([helper.make_node("Identity", ["types"], ["logits"])], "identity", [types], [logits])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    save(model, tmp_path / backends.GRAPH_FILE)
    return tmp_path


def test_serving_group_equals_main_dependencies_without_omitted_packages():
    dependencies, omitted = PYPROJECT["project"]["dependencies"], set(SERVING_OMITTED_PACKAGES.values())
    expected = [line for line in dependencies if Requirement(line).name not in omitted]
    assert PYPROJECT["dependency-groups"]["serving"] == expected
    assert len(dependencies) - len(expected) == len(omitted)


def test_backend_without_torch_uses_onnx_beside_gpu_driver_or_names_torch(graph_directory, monkeypatch):
    (graph_directory / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", f"{graph_directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setitem(sys.modules, "torch", None)  # makes it unimportable
    assert isinstance(backends.load_backend(graph_directory, {}, device=None, threads=1), backends.OnnxBackend)
    with pytest.raises(KbgateError, match=r"--device cuda needs .* not installed: torch\. Run `pip install \.`"):
        backends.load_backend(graph_directory, {}, device="cuda", threads=1)
    with pytest.raises(KbgateError, match="without an ONNX graph needs"):
        backends.load_backend(graph_directory / "empty", {}, device=None, threads=1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_onnx_thread_count_follows_affinity_mask_or_argument(graph_directory):
    original_mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(original_mask)})
    try:
        loaded = [backends.load_backend(graph_directory, {}, device="cpu", threads=count) for count in (None, 3)]
    finally:
        os.sched_setaffinity(0, original_mask)
    assert [backend._session.get_session_options().intra_op_num_threads for backend in loaded] == [1, 3]
