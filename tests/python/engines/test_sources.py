"""The plug-ins against the source of the engines' pinned versions.

KMINT_ENGINES names a folder into which pip may download them (300 MB, once). Without it these are skipped.
"""

import ast
import functools
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import kmint.engines
from kmint.engines.hooks import parse_module
from kmint.engines.sglang import SGLANG
from kmint.engines.startup import OPS
from kmint.engines.vllm import VLLM

pytestmark = [
    pytest.mark.skipif(not os.environ.get("KMINT_ENGINES"), reason="KMINT_ENGINES is not set"),
    pytest.mark.parametrize("engine", [SGLANG, VLLM], ids=lambda engine: engine.package),
]


def site_of(engine):
    """A folder with the Python files of the engine's wheel."""
    site = Path(os.environ["KMINT_ENGINES"], f"{engine.package}-{engine.pinned_version}")
    if not (site / "complete").exists():
        wanted = f"{engine.package}=={engine.pinned_version}"
        options = "--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12"
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "-d", site, wanted], check=True)
        (path,) = site.glob("*.whl")
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(site, [name for name in wheel.namelist() if name.endswith(".py")])
        path.unlink()
        (site / "complete").touch()
    return site


def plug_in_nodes(engine):
    for path in Path(kmint.engines.__file__).with_name(engine.package).glob("*.py"):
        yield from ast.walk(ast.parse(path.read_text()))


def test_every_hook_has_its_targets_parameters(engine):
    assert len(engine.hooks) > 10
    assert engine.mismatches(site_of(engine), OPS) == []


def test_every_name_that_is_imported_from_the_engine_exists(engine):
    @functools.cache
    def names_in(module):
        nodes = [node for statement in parse_module(site_of(engine), module) for node in ast.walk(statement)]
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
