"""The plug-ins against the source of the engines' pinned versions. They need KMINT_ENGINES."""

import ast
import functools
from pathlib import Path

import pytest
from pinned import needs_sources, site_of

import kmint.engines
from kmint.engines.choice import OPS
from kmint.engines.hooks import read_module
from kmint.engines.sglang import SGLANG
from kmint.engines.vllm import VLLM

pytestmark = [
    needs_sources,
    pytest.mark.parametrize("engine", [SGLANG, VLLM], ids=lambda engine: engine.package),
]


def plug_in_nodes(engine):
    for path in Path(kmint.engines.__file__).with_name(engine.package).glob("*.py"):
        yield from ast.walk(ast.parse(path.read_text()))


def test_every_hook_has_its_targets_parameters(engine):
    assert len(engine.hooks) > 10
    assert engine.mismatches(site_of(engine), OPS) == []
    assert [hook.name for hook in engine.hooks if hook.source_differs] == []


def test_every_name_that_is_imported_from_the_engine_exists(engine):
    @functools.cache
    def names_in(module):
        _, statements = read_module(site_of(engine), module)
        nodes = [node for statement in statements for node in ast.walk(statement)]
        return (
            {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
            | {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
            | {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        )

    imported = [
        (node.module, alias.name)
        for node in plug_in_nodes(engine)
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(engine.package + ".")
        for alias in node.names
    ]
    assert imported
    assert [(module, name) for module, name in imported if name not in names_in(module)] == []
