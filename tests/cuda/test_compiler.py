"""`gpu_obstacle` reports a C compiler that Triton cannot use, and only then."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import dp_kernels
from dp_kernels._core import gpus

pytestmark = pytest.mark.gpu

COMPILER = shutil.which("gcc") or shutil.which("clang")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def empty_path(monkeypatch, tmp_path):
    """The PATH is this empty folder, and Triton has built nothing yet."""
    monkeypatch.setattr(gpus, "triton_needs_compiler", lambda: True)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    return tmp_path


def test_only_the_triton_ops_need_a_compiler(empty_path):
    assert "put gcc or clang on the PATH" in dp_kernels.gpu_obstacle()
    assert "put gcc or clang on the PATH" in dp_kernels.gpu_obstacle(ops=["attention"])
    assert dp_kernels.gpu_obstacle(ops=["nms_3d"]) is None


@pytest.mark.parametrize("name", ["gcc", "clang", "cc"])
def test_the_names_that_are_looked_for(name, empty_path):
    (empty_path / name).symlink_to(COMPILER)
    assert (dp_kernels.gpu_obstacle() is None) == (name != "cc")


def test_cc_comes_first_and_is_one_program(empty_path, monkeypatch):
    monkeypatch.setenv("CC", COMPILER)
    assert dp_kernels.gpu_obstacle() is None
    (empty_path / "gcc").symlink_to(COMPILER)
    for wrong in ("no-such-compiler", "gcc -pthread", ""):
        monkeypatch.setenv("CC", wrong)
        assert f"cannot run {wrong!r}" in dp_kernels.gpu_obstacle()


def test_pythons_headers_must_be_where_the_compiler_looks(empty_path, monkeypatch):
    headers = sysconfig.get_config_var("INCLUDEPY")
    monkeypatch.setenv("CC", COMPILER)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(empty_path))
    monkeypatch.delenv("C_INCLUDE_PATH", raising=False)
    monkeypatch.delenv("CPATH", raising=False)
    obstacle = dp_kernels.gpu_obstacle()
    assert "python3-dev" in obstacle and "\n" not in obstacle
    monkeypatch.setenv("CPATH", headers)
    assert dp_kernels.gpu_obstacle() is None


def test_tritons_own_way_to_build_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("triton.knobs.build.impl", lambda *_: "module.so")
    assert dp_kernels.gpu_obstacle() is None


def test_the_report_agrees_with_triton_whether_its_cache_is_empty_or_not(tmp_path):
    script = """
import json, sys, dp_kernels
obstacle = dp_kernels.gpu_obstacle()
checks = dp_kernels.check_ops("cuda", [sys.argv[1]])
print(json.dumps([obstacle, next(checks).status]))
"""

    def outcome(compiler, op):
        environment = os.environ | {"CC": compiler, "TRITON_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", script, op]
        return json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))

    obstacle, status = outcome("no-such-compiler", "group_norm")
    assert "Triton needs a C compiler" in obstacle and status == "FAILED"
    assert outcome(COMPILER, "group_norm") == [None, "ok"]
    obstacle, status = outcome("no-such-compiler", "bev_collapse")
    assert (obstacle is None) == (status == "ok")
