"""What the compilers report of our kernels, and which GPUs each op accepts. None needs a GPU."""

import json
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from torch.utils.cpp_extension import include_paths

import dp_kernels
from tests import null_gpu

ROOT = Path(__file__).parents[2]
# Most users have sm_86, or sm_89 with the same limits. The others take minutes more.
ARCHITECTURES = [86, *(pytest.param(n, marks=pytest.mark.slow) for n in (80, 90, 120))]
TRITON_BENCHMARKS = [
    f"benchmarks/test_{name}.py" for name in ("attention", "lift", "surround", "norm", "ops")
]
TRAINING_STEP = "benchmarks/test_model.py::test_training_step"
STEPS = [("tiny", 86), ("small", 86), *(("paper", n) for n in (86, 80, 90, 120))]

needs_null_gpu = pytest.mark.skipif(bool(null_gpu.obstacle()), reason=str(null_gpu.obstacle()))


def on_null_gpu(architecture, *arguments, **variables):
    environment = null_gpu.environment(architecture) | variables
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@cache
def variants_by_benchmark(architecture):
    """The Triton variants that our ops compile in each benchmark, all run in one process."""
    from tools.compiler_report import Resources

    presets = " or ".join(preset for preset, n in STEPS if n == architecture)
    command = "-m", "pytest", "-q", "--tb=short", "-p", "tests.kernels.record_variants"
    selection = *TRITON_BENCHMARKS, TRAINING_STEP, "-k", f"not test_training_step or {presets}"
    with TemporaryDirectory() as folder:
        outputs = {"BENCHMARKS_OUT": folder, "VARIANTS_OUT": f"{folder}/variants.json"}
        on_null_gpu(architecture, *command, "--rehearse=ours", *selection, **outputs)
        records = json.loads(Path(outputs["VARIANTS_OUT"]).read_text())
    return {test: [Resources(**row) for row in rows] for test, rows in records.items()}


def compiled_by(architecture, is_selected):
    records = variants_by_benchmark(architecture)
    return [variant for test in filter(is_selected, records) for variant in records[test]]


@needs_null_gpu
@pytest.mark.xdist_group("gigabytes")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_triton_kernel_spills_at_the_benchmarks_shapes(architecture):
    variants = compiled_by(architecture, lambda test: TRAINING_STEP not in test)
    sources = "".join(path.read_text() for path in ROOT.glob("dp_kernels/triton/*_kernels.py"))
    kernels = re.findall(r"(?m)^@(?:triton.jit|_kernel)\ndef ([a-z]\w+)", sources)
    assert {variant.kernel for variant in variants} == {*kernels}
    assert not [variant for variant in variants if not variant.fits(architecture)]


@needs_null_gpu
@pytest.mark.xdist_group("gigabytes")
@pytest.mark.parametrize(
    ("preset", "architecture"),
    [pytest.param(preset, n, marks=[pytest.mark.slow] * (n != 86)) for preset, n in STEPS],
)
def test_a_first_step_compiles_few_variants_and_none_spills(preset, architecture):
    variants = compiled_by(architecture, lambda test: TRAINING_STEP in test and preset in test)
    assert 10 < len(variants) <= 30
    assert not [variant for variant in variants if not variant.fits(architecture)]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 120])
def test_no_cuda_kernel_spills(architecture, tmp_path):
    if f"sm_{architecture}" not in subprocess.check_output(["nvcc", "--list-gpu-code"], text=True):
        pytest.skip("this nvcc does not know the architecture")
    source = tmp_path / "all.cu"
    paths = sorted(ROOT.glob("csrc/*/*.cu"))
    source.write_text("".join(f'#include "{path}"\n' for path in paths))
    command = ["nvcc", "-cubin", "-O3", "-std=c++20", "--expt-relaxed-constexpr", "-Xptxas=-v"]
    command += [
        f"-arch=sm_{architecture}",
        "-DUSE_CUDA",
        "-DTORCH_TARGET_VERSION=0x020a000000000000",
    ]
    command += [f"-I{path}" for path in (ROOT / "csrc", *include_paths())]
    report = subprocess.check_output(
        [*command, source], cwd=tmp_path, stderr=subprocess.STDOUT, text=True
    )
    spills = re.findall(r"properties for (\S+)\n.* (\d+) bytes spill stores", report)
    assert len(spills) > 40 and not [name for name, size in spills if int(size)]
    assert 0 < max(map(int, re.findall(r"(\d+) bytes smem", report))) <= 48 * 1024


@needs_null_gpu
def test_no_cuda_kernel_tests_for_nan_in_the_way_that_the_assembler_drops():
    """It takes |x| >= 0 to be true. The emulator cannot show that, since it does not assemble."""
    dump = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    ptx = subprocess.check_output([dump, "-ptx", find_spec("dp_kernels._cuda").origin], text=True)
    if not (kernels := ptx.split(".entry")[1:]):
        pytest.skip("this build holds no PTX")
    for kernel in kernels:
        absolute = re.findall(r"abs\.f\d\d\s+(%\w+),", kernel)
        compared = re.findall(r"setp\.(?:ge|ltu)\.f\d\d\s+%\w+, (%\w+), 0[fd][08]0+;", kernel)
        assert not {*absolute} & {*compared}, kernel.split("(")[0]


@needs_null_gpu
def test_a_t4_runs_the_cuda_ops_and_is_told_why_not_the_others():
    script = """
import json, dp_kernels
from dp_kernels._core.examples import Examples
from dp_kernels.ops import OPS

def outcome(op):
    try:
        OPS[op].function(**OPS[op].example(Examples("cuda")))
    except RuntimeError as error:
        return str(error)

print(json.dumps({op: [outcome(op), dp_kernels.gpu_obstacle(ops=[op])] for op in OPS}))
"""
    for op, (error, obstacle) in json.loads(on_null_gpu(75, "-c", script)).items():
        wanted = f"{op}: needs compute capability 8.0 or newer, but Null GPU has 7.5"
        assert (
            error == obstacle == (wanted if dp_kernels.backends()[op]["cuda"] == "Triton" else None)
        )
