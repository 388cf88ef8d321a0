"""The ops survive the loss of any private name of torch. tests/cuda has those of a launch."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.private_names import CHANGES, NAMES

ROOT = Path(__file__).parents[2]
PRIVATE = re.compile(r"(torch|triton|tl|forward_ad)(\.\w+)*\._[a-zA-Z]|.*\._(op_dk|schema|dynamo)")


@pytest.fixture(scope="module")
def outcomes():
    command = [sys.executable, "-m", "tests.kernels.private_names"]
    rows = json.loads(subprocess.check_output(command, cwd=ROOT, text=True))
    return {(name, change): (error, warnings) for name, change, error, warnings in rows}


def test_this_torch_needs_no_fallback(outcomes):
    assert outcomes[None, None] == (None, [])


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", NAMES)
def test_the_ops_warn_and_are_right_without_a_private_name(name, change, outcomes):
    error, warnings = outcomes[name, change]
    assert error is None, error
    assert 1 <= len(warnings) <= 2, warnings  # two lookups need `DispatchKey`


def dotted_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_one_module_alone_uses_private_names():
    users = [
        path.name
        for path in (ROOT / "dp_kernels").rglob("*.py")
        if any(map(PRIVATE.match, dotted_names(path.read_text("utf-8"))))
    ]
    assert users == ["internals.py"]
