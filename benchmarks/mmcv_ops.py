"""mmcv's GPU box ops, built from two files of its source release.

`python -m benchmarks.mmcv_ops` compiles them in .rivals/. It first downloads the release to
gpu-bundle/, unless it is there.
"""

import os
import re
import subprocess
import sys
import tarfile
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch.utils import cpp_extension

from tools.gpu_bundle import MMCV_RELEASE, MMCV_VERSION, download_mmcv

FOLDER = Path(__file__).parents[1] / ".rivals"
BINDING = """
#include <torch/extension.h>
using at::Tensor;
void IoU3DBoxesOverlapBevForwardCUDAKernelLauncher(int, Tensor, int, Tensor, Tensor);
void IoU3DNMS3DForwardCUDAKernelLauncher(Tensor, Tensor&, Tensor&, float);
Tensor DiffIoURotatedSortVerticesCUDAKernelLauncher(Tensor, Tensor, Tensor);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("iou3d_boxes_overlap_bev_forward", [](Tensor a, Tensor b, Tensor out) {
    IoU3DBoxesOverlapBevForwardCUDAKernelLauncher(a.size(0), a, b.size(0), b, out);
  });
  m.def("iou3d_nms3d_forward", &IoU3DNMS3DForwardCUDAKernelLauncher, py::arg("boxes"),
        py::arg("keep"), py::arg("count"), py::arg("nms_overlap_thresh"));
  m.def("diff_iou_rotated_sort_vertices_forward", &DiffIoURotatedSortVerticesCUDAKernelLauncher);
}
"""


@cache
def load():
    """mmcv's own Python functions over its own kernels, or None if they have not been built."""
    return build() if (FOLDER / "mmcv_boxes.so").exists() and MMCV_RELEASE.exists() else None


def build():
    """Compiles what has changed, and loads it."""
    # The nvcc on the path may be a wrapper script, far from the toolkit's libraries.
    plan = subprocess.check_output(
        ["nvcc", "--dryrun", "-c", "x.cu"], stderr=subprocess.STDOUT, text=True
    )
    cpp_extension.CUDA_HOME = str(Path(re.findall(r"_HERE_=(.+)", plan)[0]).parent)
    ops, binding = FOLDER / f"onedl_mmcv-{MMCV_VERSION}/mmcv/ops", FOLDER / "binding.cpp"
    if not binding.exists():
        with tarfile.open(MMCV_RELEASE) as archive:
            archive.extractall(FOLDER, filter="data")
        binding.write_text(BINDING)
    kernels = [ops / f"csrc/pytorch/cuda/{name}_cuda.cu" for name in ("iou3d", "diff_iou_rotated")]
    # A toolkit that is only a compiler lacks cusparse.h and its like, which torch's wheels bring.
    wheels = Path(cpp_extension.__file__).parents[2].glob("nvidia/*/include")
    extension = cpp_extension.load(
        "mmcv_boxes",
        [str(path) for path in (binding, *kernels)],
        extra_cuda_cflags=["-DMMCV_WITH_CUDA", *(f"-Xcompiler=-idirafter,{p}" for p in wheels)],
        extra_include_paths=[str(ops / "csrc/common"), str(ops / "csrc/common/cuda")],
        build_directory=str(FOLDER),
    )

    # Empty packages stand in for the rest of mmcv, which these two modules do not need.
    for name in ("mmcv", "mmcv.ops", "mmcv.utils"):
        sys.modules[name] = ModuleType(name)
    sys.modules["mmcv.ops"].__path__ = [str(ops)]
    sys.modules["mmcv.utils"].ext_loader = SimpleNamespace(load_ext=lambda *_: extension)
    modules = map(import_module, ("mmcv.ops.iou3d", "mmcv.ops.diff_iou_rotated"))
    return SimpleNamespace(**{k: x for module in modules for k, x in vars(module).items()})


if __name__ == "__main__":
    if not MMCV_RELEASE.exists():
        download_mmcv()
    if not torch.cuda.is_available():  # or torch compiles for the GPU that it finds
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "9.0")
    print("built", build().nms3d.__module__)
