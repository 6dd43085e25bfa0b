"""Behavior that depends on a library's version, a cluster's size or the platform."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from kbgate import atomic_io
from kbgate.pipelines.annotation.executors import _get_min_pool_size
from tests.project.source_tree import PYPROJECT


@pytest.mark.parametrize(("name", "incompatible_version"), [("torch", "2.10"), ("tokenizers", "1.0")])
def test_requirement_excludes_version_without_used_api(name, incompatible_version):
    specifiers = {item.name: item.specifier for item in map(Requirement, PYPROJECT["project"]["dependencies"])}
    assert incompatible_version not in specifiers[name]


@pytest.mark.parametrize(
    ("resources", "gpu_demand", "expected_size", "expected_warning"),
    [
        ({"CPU": 8.0}, 0, 4, None),
        ({"CPU": 2.0}, 0, 2, "has 2 CPUs"),
        ({}, 0, 1, "has 0 CPUs"),
        ({"CPU": 8.0, "GPU": 1.0}, 1, 1, "has 1 GPU."),
    ],
)
def test_small_ray_cluster_warns_and_starts_workers_that_fit(
    caplog, resources, gpu_demand, expected_size, expected_warning
):
    assert _get_min_pool_size(resources, 4, {"CPU": 1, "GPU": gpu_demand}) == expected_size
    assert (expected_warning in caplog.text) if expected_warning else not caplog.records


def test_replace_file_retries_on_windows_while_target_is_open(tmp_path, monkeypatch):
    source, target, delays, replace_path = tmp_path / "new", tmp_path / "old", [], Path.replace
    source.write_text("new")
    target.write_text("old")

    def replace_after_two_delays(path, destination):
        if len(delays) < 2:
            raise PermissionError
        return replace_path(path, destination)

    monkeypatch.setattr(atomic_io, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(atomic_io, "time", SimpleNamespace(sleep=delays.append))
    monkeypatch.setattr(Path, "replace", replace_after_two_delays)
    atomic_io.replace_file(source, target)
    assert (target.read_text(), len(delays)) == ("new", 2)
