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
ARCHITECTURES = [80, 86, 90, 120]  # sm_89 has the limits of sm_86
TRITON_BENCHMARKS = [
    f"benchmarks/test_{name}.py"
    for name in ("attention", "lift", "surround", "norm", "deform_conv", "ops")
]
SAME_TILES = "test_deform_conv2d and (BEVDepth or 4-torch)"  # as ResNet's third stage has
TRAINING_STEP = "benchmarks/test_model.py::test_training_step"
STEPS = [("tiny", 86), ("small", 86), *(("paper", n) for n in (86, 80, 90, 120))]
SPILL_MARK = "SpillRefill"
SPILLING_KERNEL = """
__global__ void hold(volatile float* x) {
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = x[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) x[i] = held[i];
}
"""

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
    wanted = f"(not test_training_step or {presets}) and not ({SAME_TILES})"
    selection = *TRITON_BENCHMARKS, TRAINING_STEP, "-k", wanted
    with TemporaryDirectory() as folder:
        outputs = {"BENCHMARKS_OUT": folder, "VARIANTS_OUT": f"{folder}/variants.json"}
        on_null_gpu(architecture, *command, "--rehearse=ours", *selection, **outputs)
        records = json.loads(Path(outputs["VARIANTS_OUT"]).read_text())
    return {test: [Resources(**row) for row in rows] for test, rows in records.items()}


def compiled_by(architecture, is_selected):
    records = variants_by_benchmark(architecture)
    return [variant for test in filter(is_selected, records) for variant in records[test]]


@needs_null_gpu
@pytest.mark.slow
@pytest.mark.xdist_group("gigabytes")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_triton_kernel_spills_at_the_benchmarks_shapes(architecture):
    variants = compiled_by(architecture, lambda test: TRAINING_STEP not in test)
    sources = "".join(path.read_text() for path in ROOT.glob("dp_kernels/triton/*_kernels.py"))
    kernels = re.findall(r"(?m)^@(?:triton.jit|_kernel)\ndef ([a-z]\w+)", sources)
    assert {variant.kernel for variant in variants} == {*kernels}
    assert not [variant for variant in variants if not variant.fits(architecture)]


@needs_null_gpu
@pytest.mark.slow
@pytest.mark.xdist_group("gigabytes")
@pytest.mark.parametrize(("preset", "architecture"), STEPS)
def test_a_first_step_compiles_few_variants_and_none_spills(preset, architecture):
    variants = compiled_by(architecture, lambda test: TRAINING_STEP in test and preset in test)
    assert 10 < len(variants) <= 30
    assert not [variant for variant in variants if not variant.fits(architecture)]


@needs_null_gpu
@pytest.mark.slow
@pytest.mark.parametrize("architecture", [86, 120])
def test_every_additive_mask_fits_the_least_shared_memory(architecture):
    """Triton refuses to launch a kernel that needs more. Autocast leaves a mask in float32."""
    script = """
import torch, dp_kernels

def leaf(columns, dtype):
    return torch.empty(8, 8, 512, columns, dtype=dtype, device="cuda", requires_grad=True)

half, full = torch.float16, torch.float32
lengths = torch.empty(8, dtype=torch.int64, device="cuda")  # which keep the call from SDPA
for width in 32, 64, 128:
    for dtype, mask_dtype in (half, half), (half, full), (full, full):
        q = leaf(width, dtype)
        options = {"mask": leaf(512, mask_dtype), "dropout": 0.1, "key_lengths": lengths}
        dp_kernels.attention(q, q, q, **options).backward(q)
"""
    on_null_gpu(architecture, "-c", script)


def dump(binary, *options):
    program = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    done = subprocess.run([program, *options, binary], capture_output=True, text=True, check=True)
    return done.stdout


def nvcc(source, architecture, *options):
    """Compiles a source file to a cubin beside it. Returns the assembler's report."""
    command = ["nvcc", "-cubin", f"-arch=sm_{architecture}", "-Xptxas=-v", *options, source]
    return subprocess.check_output(command, cwd=source.parent, stderr=subprocess.STDOUT, text=True)


def marks_spills(architecture, folder):
    """Whether this toolkit marks the spills in a binary, as CUDA 13 does."""
    source = folder / "spilling.cu"
    source.write_text(SPILLING_KERNEL)
    report = nvcc(source, architecture, "-maxrregcount=32")
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) > 0
    return SPILL_MARK in dump(source.with_suffix(".cubin"), "-elf")


def built_shared_memory(architecture):
    """Each built kernel's bytes of shared memory, if the build has code for this architecture."""
    if not (library := find_spec("dp_kernels._cuda")):
        return []
    usage = dump(library.origin, "-res-usage", f"-arch=sm_{architecture}")
    return [int(size) for size in re.findall(r"SHARED:(\d+)", usage)]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    "architecture",
    [75, 80, 90, 120, *(pytest.param(sm, marks=pytest.mark.slow) for sm in (86, 89))],
)
def test_no_cuda_kernel_spills(architecture, tmp_path):
    """It reads the built library where it can. Code for sm_86 and sm_89 is compiled here."""
    if f"sm_{architecture}" not in subprocess.check_output(["nvcc", "--list-gpu-code"], text=True):
        pytest.skip("this nvcc does not know the architecture")
    shared = built_shared_memory(architecture)
    if shared and marks_spills(architecture, tmp_path):
        code = dump(find_spec("dp_kernels._cuda").origin, "-elf", f"-arch=sm_{architecture}")
        assert len(shared) > 40 and code.count("EIATTR_REGCOUNT") >= len(shared)
        assert code.count(SPILL_MARK) == 0
    else:
        source = tmp_path / "all.cu"
        paths = sorted(ROOT.glob("csrc/*/*.cu"))
        source.write_text("".join(f'#include "{path}"\n' for path in paths))
        options = ["-O3", "-std=c++20", "--expt-relaxed-constexpr", "-DUSE_CUDA"]
        options += ["-DTORCH_TARGET_VERSION=0x020a000000000000"]
        options += [f"-I{path}" for path in (ROOT / "csrc", *include_paths())]
        report = nvcc(source, architecture, *options)
        spills = re.findall(r"properties for (\S+)\n.* (\d+) bytes spill stores", report)
        assert len(spills) > 40 and not [name for name, size in spills if int(size)]
        shared = [int(size) for size in re.findall(r"(\d+) bytes smem", report)]
    assert 0 < max(shared) <= 48 * 1024


@needs_null_gpu
def test_no_cuda_kernel_tests_for_nan_in_the_way_that_the_assembler_drops():
    """It takes |x| >= 0 to be true. The emulator cannot show that, since it does not assemble."""
    ptx = dump(find_spec("dp_kernels._cuda").origin, "-ptx")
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
