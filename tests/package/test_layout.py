"""Which part of the source may import which, read from its import statements."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("dyncp", "scheduler_service", "trainer")
    for path in (ROOT / package).rglob("*.py")
}
APPLICATIONS = ("trainer.app", "trainer.check", "trainer.demo", "trainer.__main__")
PREPARING = [f"scheduler_service.{name}" for name in ("images", "prepare", "cli.prepare_images")]


def statements(module):
    """Those in functions and under TYPE_CHECKING too."""
    nodes = ast.walk(ast.parse(FILES[module].read_text()))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def imports(module):
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in statements(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
            continue
        source = resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            yield f"{source}.{alias.name}" if f"{source}.{alias.name}" in FILES else source


GRAPH = {module: set(imports(module)) for module in FILES}


def inside(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize(
    ("importers", "but", "forbidden"),
    [
        ("trainer", APPLICATIONS, APPLICATIONS),
        ("scheduler_service", (), ("trainer", "dyncp")),
        ("scheduler_service", ("scheduler_service.images",), ("torch", "PIL")),
        ("scheduler_service", PREPARING, ("scheduler_service.images",)),
        ("scheduler_service.planning", (), ("scheduler_service.data", "pyarrow", "grpc")),
        ("trainer", (), ("grpc", "scheduler_service.wire", "scheduler_service.server", "dyncp")),
        ("trainer.app", ("trainer.app.flags", "trainer.app.flag_definitions"), ("argparse",)),
    ],
)
def test_imports_run_one_way(importers, but, forbidden):
    modules = [module for module in GRAPH if inside(module, importers) and not inside(module, *but)]
    assert modules
    assert [(m, name) for m in modules for name in GRAPH[m] if inside(name, *forbidden)] == []


def test_there_is_no_import_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) >= set(FILES)


def test_the_trainer_package_never_spells_its_own_name():
    """Beside a user's `trainer`, it is loaded under another."""
    absolute = [
        (module, name)
        for module in FILES
        if inside(module, "trainer")
        for node in statements(module)
        if not getattr(node, "level", 0)
        for name in (
            [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
        )
        if inside(name, "trainer")
    ]
    assert absolute == []
