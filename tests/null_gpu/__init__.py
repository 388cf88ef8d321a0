"""A null GPU: stand-ins for CUDA's runtime, driver, cuBLAS and cuDNN that launch nothing.

In a process that `python -m tests.null_gpu` starts, `torch.cuda.is_available()` is true. torch's
CUDA dispatch, allocator, autocast and graph capture, Triton's compiler and launcher, and the host
side of our CUDA library all run as they would on a GPU. That shows their errors, their waits for
the device and their host time. It shows nothing of a kernel's arithmetic or speed.

Tensors hold no meaningful values, unless `--values` has `values.py` fill them in.
"""

import ctypes
import hashlib
import os
import runpy
import subprocess
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
RUNTIME, DRIVER, NVRTC = "libnull_gpu.so", "libcuda.so.1", "libnvrtc.so.13"
IS_ACTIVE = "NULL_GPU" in os.environ  # which holds its compute capability, such as 90


def _folder_of(package):
    return Path(find_spec(package).submodule_search_locations[0])


def _torch_version():
    """The variables of `torch.version`, without the seconds that importing torch takes."""
    return runpy.run_path(str(_folder_of("torch") / "version.py"))


def obstacle():
    """Why the null GPU cannot run in this environment, or None if it can."""
    if not (_torch_version()["cuda"] or "").startswith("13.") or not find_spec("nvidia.cu13"):
        return "it stands in for CUDA 13, so it needs a torch wheel that was built for that"
    if not (find_spec("triton") and any(_folder_of("dp_kernels").glob("_cuda.*so"))):
        return "it needs Triton, and dp_kernels built with nvcc"
    return None


def build():
    """Compiles the stand-ins, unless these sources have been already. Returns their folder."""
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]")))
    digest = hashlib.sha256(sources + _torch_version()["__version__"].encode()).hexdigest()[:12]
    folder = HERE.parents[1] / "build" / f"null-gpu-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    # The types are those of torch's own runtime. Its wheel lacks crt/, which Triton's has.
    cuda, triton = _folder_of("nvidia.cu13"), _folder_of("triton")
    compiler = ["cc", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", f"-isystem{cuda}/include"]
    compiler += [f"-isystem{triton}/backends/nvidia/include"]
    with FileLock(folder / "lock"):
        for name, inputs in (
            (RUNTIME, [HERE / "runtime.c", HERE / "libraries.c", "-ldl"]),
            (DRIVER, [HERE / "driver.c", folder / RUNTIME]),
            (NVRTC, [HERE / "nvrtc.c", "-Wl,--default-symver"]),
        ):
            if not (folder / name).exists():
                output = [f"-Wl,-soname,{name}", "-o", folder / name]
                subprocess.run([*compiler, *inputs, *output], check=True)
    return folder


def _prefixed(name, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))


def environment(architecture=90, values=False):
    """The environment variables of a process whose one GPU is a null GPU of this architecture."""
    folder = build()
    return os.environ | {
        "NULL_GPU": str(architecture),
        "LD_PRELOAD": f"{RUNTIME} {NVRTC}",
        "LD_LIBRARY_PATH": _prefixed("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": _prefixed("PYTHONPATH", *[HERE / "startup"] * values, HERE.parents[1]),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_INTERPRET": "0",
        # What these two would cache must never reach a real GPU.
        "USE_PYTORCH_KERNEL_CACHE": "0",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # our stand-in for cuDNN has no attention
        "CUDA_VISIBLE_DEVICES": "0",
    }


def variable(name, kind=ctypes.c_long):
    """The global `null_<name>` of runtime.c, whose `value` may be read and set."""
    return kind.in_dll(ctypes.CDLL(RUNTIME), f"null_{name}")
