"""The project's source modules and their imports."""

import ast
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
LAYERS = ("kbgate", "kb_sources", "pipelines", "cli")  # each may import only those before it


def list_source_paths():
    return sorted(path for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))


def get_installed_parts(path):
    """Return the parts of a source file's path in an installed package."""
    parts = path.relative_to(ROOT).parts
    return parts if parts[0] == "kbgate" else ("kbgate", *parts)


def get_module_name(path):
    return ".".join(get_installed_parts(path.with_suffix(""))).removesuffix(".__init__")


def iter_imports(path):
    """Yield the dotted name of every import in ``path``, including lazy and type-only imports."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = get_installed_parts(path)[: -node.level] if node.level else ()
            yield from (".".join(filter(None, (*base, node.module, alias.name))) for alias in node.names)
