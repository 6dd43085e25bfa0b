import re
import sys
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.project.source_tree import (
    PYPROJECT,
    ROOT,
    get_installed_parts,
    get_module_name,
    iter_imports,
    list_source_paths,
)

PROJECT = PYPROJECT["project"]

# A package may import only from groups before its own.
IMPORT_ORDER = [
    ("errors", "limits", "progress", "formatting"),
    ("atomic_io", "live"),
    ("text",),
    ("kb",),
    ("files", "linking"),
    ("model", "highlighting"),
    ("networks",),
    ("training", "evaluation"),
    ("kb_sources",),
    ("pipelines",),
    ("cli",),
    ("__main__",),
]
RANK_BY_PACKAGE = {package: rank for rank, group in enumerate(IMPORT_ORDER) for package in group}
# Loaded only on a GPU or for a network without an ONNX graph, so that CPU inference never imports torch.
LAZY_BACKEND_IMPORT = ("kbgate.model.backends", "kbgate.networks.torch_backend")


@pytest.fixture(scope="module")
def import_graph():
    """The project modules that each module imports. The root package's lazy re-exports are left out."""
    paths = {get_module_name(path): path for path in list_source_paths()}
    del paths["kbgate"]
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in iter_imports(path)} & paths.keys()
        for module, path in paths.items()
    }
    graph[LAZY_BACKEND_IMPORT[0]].remove(LAZY_BACKEND_IMPORT[1])
    return graph


def get_requirements(*extras):
    lines = PROJECT["dependencies"] + [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    return {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}


def find_undeclared_imports(paths, *extras):
    declared, distributions = get_requirements(*extras), packages_distributions()
    imported = {name.partition(".")[0] for path in paths for name in iter_imports(path)}
    return [
        name
        for name in sorted(imported - sys.stdlib_module_names - {"kbgate", "tests", "benchmarks"})
        if not any(canonicalize_name(distribution) in declared for distribution in distributions.get(name, [name]))
    ]


def test_imports_follow_package_order(import_graph):
    violations = [
        f"{module} imports {imported}"
        for module, imports in import_graph.items()
        for imported in imports
        if (package := module.split(".")[1]) != (imported_package := imported.split(".")[1])
        and RANK_BY_PACKAGE[imported_package] >= RANK_BY_PACKAGE[package]
    ]
    assert violations == []


def test_modules_have_no_import_cycle(import_graph):
    assert set(TopologicalSorter(import_graph).static_order()) == set(import_graph)


def test_package_list_matches_source_tree():
    directories = {path.parent for path in list_source_paths()}
    expected = {".".join(get_installed_parts(directory)) for directory in directories}
    assert set(PYPROJECT["tool"]["setuptools"]["packages"]) == expected
    assert [directory for directory in directories if not (directory / "__init__.py").is_file()] == []


def test_source_imports_only_declared_dependencies():
    assert find_undeclared_imports(list_source_paths(), "ray", "spacy") == []


def test_tests_import_only_development_dependencies():
    # pytest itself requires packaging.
    assert set(find_undeclared_imports((ROOT / "tests").rglob("*.py"), "dev", "ray")) <= {"packaging"}


def test_constraints_are_exact_pins_that_satisfy_requirements():
    lines = [line for line in (ROOT / "constraints.txt").read_text("utf-8").splitlines() if not line.startswith("#")]
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == []
    pins = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    required = get_requirements("dev", "ray")
    assert [name for name in required if name not in pins or pins[name] not in required[name].specifier] == []
