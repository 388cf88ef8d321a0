"""Imports go one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import dp_kernels

ROOT = Path(__file__).parents[1]
LAYERS = [
    *(
        "errors",
        "signals",
        "devices",
        "files",
        "locks",
        "staging",
        "images",
        "geometry",
        "editing",
        "data",
        "nn",
        "diffusion",
    ),
    *("metrics", "models", "evaluation", "training", "viz", "studio", "cli", "__main__"),
]


def imports(package):
    """The dotted names that each module imports, within functions too."""
    for path in sorted((ROOT / package).rglob("*.py")):
        names = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "dp_kernels":
                names.add(f"dp_kernels.{node.attr}")
        yield (
            ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"),
            names,
        )


def test_each_layer_imports_only_those_before_it():
    for module, names in imports("diffpillars"):
        for name in names if module != "diffpillars" else ():
            if name.startswith("diffpillars."):
                own, other = (LAYERS.index(x.split(".")[1]) for x in (module, name))
                assert other <= own, f"{module} imports {name}"


def test_models_use_only_the_public_kernels():
    for module, names in imports("diffpillars"):
        used = {name.split(".")[1] for name in names if name.startswith("dp_kernels.")}
        assert used <= {*dp_kernels.__all__}, module


@pytest.mark.parametrize("package", ["dp_kernels", "diffpillars"])
def test_no_modules_import_each_other(package):
    graph = dict(imports(package))
    for module, names in graph.items():
        sources = {name if name in graph else name.rpartition(".")[0] for name in names}
        graph[module] = sources & graph.keys() - {module}
    assert package in list(TopologicalSorter(graph).static_order())
    assert not any("diffpillars" in name for _, names in imports("dp_kernels") for name in names)
