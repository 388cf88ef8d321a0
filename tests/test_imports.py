"""Imports go one way, load little, and do not reach into a model's or a data set's folder."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch

import diffpillars
import dp_kernels
from diffpillars.datasets.catalog import DATASETS, GENERATORS
from diffpillars.models.catalog import MODELS, build_model, presets

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("errors", "runtime", "files", "images", "structures", "io", "editing", "transforms"),
    *("metrics", "viz", "datasets", "nn", "diffusion", "models", "training", "api"),
    *("experiments", "studio", "cli", "__main__"),
]
TABLES = (
    "diffpillars.models.catalog",
    "diffpillars.datasets.catalog",
    "diffpillars.io.migrations.models",
)
MAX_LINES = 300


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
            is_public = module.startswith("diffpillars.cli") and name.count(".") == 1
            if name.startswith("diffpillars.") and not is_public:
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


def owned_classes():
    """Each model's, config's and data set's class name, and the module or folder that owns it."""
    with torch.device("meta"):
        configs = {type(recipe.model): recipe.model for recipe in (f() for f in presets().values())}
        models = [type(build_model(config)) for config in configs.values()]
    assert {kind.__name__ for kind in models} == MODELS.keys()
    kinds = [*models, *configs, *DATASETS, *(make.__self__ for make in GENERATORS.values())]
    return {kind.__name__: folder_of(kind.__module__) for kind in kinds}


def folder_of(module):
    """Models' folders are grouped by kind, and so lie one level deeper than data sets'."""
    depth = 4 if module.startswith("diffpillars.models.") else 3
    return ".".join(module.split(".")[:depth])


def names_in(source):
    """Every identifier, and every string that is nothing but one."""
    for node in ast.walk(ast.parse(source)):
        for field in ("id", "attr", "name", "value"):
            if isinstance(text := getattr(node, field, None), str) and text.isidentifier():
                yield text


def test_only_its_folder_and_the_tables_name_a_models_or_data_sets_class():
    owners = owned_classes()
    assert len(owners) >= 14 and {*names_in("isinstance(x, a.Kitti)")} & owners.keys()
    for path in (ROOT / "diffpillars").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        # The rows of a paper's table are titled with the systems' names.
        source = re.sub(r'Row\("\w+"', "Row(''", path.read_text("utf-8"))
        for name in {*names_in(source)} & owners.keys():
            assert module in TABLES or f"{module}.".startswith(f"{owners[name]}."), (module, name)


def test_the_package_has_few_loose_modules_and_no_long_file():
    package = ROOT / "diffpillars"
    assert len(list(package.glob("[!_]*.py"))) <= 4
    lengths = {path: len(path.read_text("utf-8").splitlines()) for path in package.rglob("*.py")}
    assert not [path for path, length in lengths.items() if length > MAX_LINES]


def test_every_public_name_exists():
    listed = re.findall(r'"(\w+)"', (ROOT / "diffpillars/__init__.pyi").read_text("utf-8"))
    assert sorted(listed) == sorted(diffpillars.__all__)
    assert all(getattr(diffpillars, name) for name in listed) and diffpillars.models.base.Model


def test_slow_libraries_are_imported_only_when_they_are_used():
    script = """if True:
        import contextlib, sys, diffpillars.cli
        for line in ("--help", "detect --help", "evaluate --help", "render --help", "score -h"):
            with contextlib.suppress(SystemExit):
                diffpillars.cli.main(line.split())
        assert "torch" not in sys.modules
        from diffpillars import Apollo, DiffusionPillars, Kitti, evaluate, load_model, train
        assert not {"timm", "torchvision", "matplotlib", "scipy", "flask"} & sys.modules.keys()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
