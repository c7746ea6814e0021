"""Imports point one way, and `import dotspec` costs nothing."""

import ast
import graphlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "dotspec"

# A module or package may import only those before it.
ORDER = """
    errors folders locks options keywords results rules schema_refs inputs
    gguf_header gguf_tensor gguf_ollama gguf_loader kernels kv_cache nn mtp_head tokenizer models
    sampler drafters decoders chat constraints
    convert hub engine __init__
    bench train server cli __main__
""".split()  # noqa: SIM905 (grouped by line)
CORE = {"kernels", "kv_cache", "nn", "mtp_head", "models", "sampler", "drafters", "decoders"}
EXTRAS = {"fastapi", "uvicorn", "prometheus_client", "llguidance", "ray", "torch"}
ORACLES = {"transformers", "llama_cpp", "safetensors", "tests"}

MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imported(node):
    """The dotted names that a syntax tree imports, also inside functions and for type checkers alone."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imported(child)


def module_of(name):
    """The file that a name such as dotspec.models.Feed is taken from."""
    found = [module for module in (name, f"{name}.__init__") if module in MODULES]
    return found[0] if found else module_of(name.rpartition(".")[0])


@pytest.fixture(scope="module")
def imports():
    return {module: set(imported(ast.parse(path.read_bytes()))) for module, path in MODULES.items()}


@pytest.fixture(scope="module")
def graph(imports):
    return {
        module: {module_of(name) for name in names if name.split(".")[0] == "dotspec"} - {module}
        for module, names in imports.items()
    }


def test_every_module_has_its_place():
    assert {module.split(".")[1] for module in MODULES} <= set(ORDER)


def test_imports_point_one_way(graph):
    def rank(module):
        return ORDER.index(module.split(".")[1])

    assert "dotspec.engine.scheduler" in graph["dotspec.engine.engine"]
    assert [(module, used) for module in graph for used in graph[module] if rank(used) > rank(module)] == []


def test_the_core_imports_nothing_of_text_even_indirectly(graph):
    reached = {module for module in graph if module.split(".")[1] in CORE}
    assert "dotspec.decoders.decoder" in reached
    while new := {used for module in reached for used in graph[module]} - reached:
        reached |= new
    assert not {module.split(".")[1] for module in reached} & {"chat", "constraints", "engine"}


def test_no_files_import_each_other_in_a_circle(graph):
    graphlib.TopologicalSorter(graph).prepare()


def test_oracles_are_never_imported(imports):
    assert not ORACLES & {name.split(".")[0] for names in imports.values() for name in names}


def test_only_the_training_itself_imports_torch(imports):
    users = {module for module, names in imports.items() if any(name.split(".")[0] == "torch" for name in names)}
    assert users == {f"dotspec.train.{name}" for name in ("network", "fitting")}


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import dotspec", EXTRAS | {"numba"}),
        ("import dotspec.train; dotspec.load, dotspec.decoders", EXTRAS | {"numba"}),
        ("import dotspec.decoders", {"dotspec.chat", "dotspec.constraints"}),
    ],
)
def test_importing_loads_no_extra_and_compiles_nothing(tmp_path, statement, unwanted):
    program = f"{statement}; import sys; print(*sys.modules)"
    environment = os.environ | {"DOTSPEC_CACHE": str(tmp_path)}
    loaded = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=PACKAGE.parent, text=True)
    assert not unwanted & set(loaded.split())
    assert not list(tmp_path.iterdir())  # a compiled kernel would be here
