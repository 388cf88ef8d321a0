"""mmcv's GPU ops that we race, built from a few files of its source release.

`python -m benchmarks.mmcv_ops` downloads the release to gpu-bundle/, unless it is there, and leaves
the library beside it. That serves any machine with the same torch, Python and GPU architecture.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import zlib
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch.utils import cpp_extension

from benchmarks.absent import not_installed, rival_loader
from benchmarks.rival_wheels import unpacked
from tools.gpu_bundle import BUNDLE, MMCV_RELEASE, MMCV_VERSION, download_mmcv

MODULE = "mmcv_rivals"
SOURCES = "iou3d", "diff_iou_rotated", "points_in_boxes", "ms_deform_attn", "modulated_deform_conv"
BINDING = """
#include <torch/extension.h>
#include "../csrc/pytorch/modulated_deform_conv.cpp"
#define ON_CUDA(step) decltype(step##_impl) step##_cuda; \\
  static const bool step = (DEVICE_REGISTRY(step##_impl).Register(at::kCUDA, step##_cuda), true);
ON_CUDA(modulated_deformable_im2col)
ON_CUDA(modulated_deformable_col2im)
ON_CUDA(modulated_deformable_col2im_coord)
void IoU3DBoxesOverlapBevForwardCUDAKernelLauncher(int, Tensor, int, Tensor, Tensor);
void IoU3DNMS3DForwardCUDAKernelLauncher(Tensor, Tensor&, Tensor&, float);
Tensor DiffIoURotatedSortVerticesCUDAKernelLauncher(Tensor, Tensor, Tensor);
void PointsInBoxesPartForwardCUDAKernelLauncher(int, int, int, Tensor, Tensor, Tensor);
using In = const Tensor&;
Tensor ms_deform_attn_cuda_forward(In, In, In, In, In, int);
void ms_deform_attn_cuda_backward(In, In, In, In, In, In, Tensor&, Tensor&, Tensor&, int);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("iou3d_boxes_overlap_bev_forward", [](Tensor a, Tensor b, Tensor out) {
    IoU3DBoxesOverlapBevForwardCUDAKernelLauncher(a.size(0), a, b.size(0), b, out);
  });
  m.def("iou3d_nms3d_forward", &IoU3DNMS3DForwardCUDAKernelLauncher, py::arg("boxes"),
        py::arg("keep"), py::arg("count"), py::arg("nms_overlap_thresh"));
  m.def("diff_iou_rotated_sort_vertices_forward", &DiffIoURotatedSortVerticesCUDAKernelLauncher);
  m.def("points_in_boxes_part_forward", [](Tensor boxes, Tensor points, Tensor out) {
    PointsInBoxesPartForwardCUDAKernelLauncher(boxes.size(0), boxes.size(1), points.size(1), boxes,
                                               points, out);
  });
  m.def("deformable_forward", &ms_deform_attn_cuda_forward);
  m.def("deformable_backward", &ms_deform_attn_cuda_backward);
  m.def("conv_forward", &modulated_deform_conv_forward);
  m.def("conv_backward", &modulated_deform_conv_backward);
}
"""


class _Deformable(torch.autograd.Function):
    """Calls mmcv's two kernels. Its own wrapper cannot be imported without mmengine."""

    @staticmethod
    def forward(ctx, kernels, *tensors):
        ctx.kernels = kernels
        ctx.save_for_backward(*tensors)
        return kernels.deformable_forward(*tensors, 64)

    @staticmethod
    def backward(ctx, grad):
        tensors = ctx.saved_tensors
        value, locations, weights = (torch.zeros_like(tensors[i]) for i in (0, 3, 4))
        ctx.kernels.deformable_backward(*tensors, grad.contiguous(), value, locations, weights, 64)
        return None, value, None, None, locations, weights


class _Convolution(torch.autograd.Function):
    """Calls mmcv's modulated convolution, with 3 × 3 taps, a padding of 1 and no bias."""

    @staticmethod
    def forward(ctx, kernels, input, offset, weight, mask):
        ctx.kernels = kernels
        ctx.options = 3, 3, 1, 1, 1, 1, 1, 1, input.shape[1] // weight.shape[1], 1, False
        ctx.save_for_backward(input, offset, weight, mask)
        none = input.new_empty(0)
        result = input.new_empty(len(input), len(weight), *offset.shape[2:])
        kernels.conv_forward(input, weight, none, none, offset, mask, result, none, *ctx.options)
        return result

    @staticmethod
    def backward(ctx, grad):
        input, offset, weight, mask = ctx.saved_tensors
        none = input.new_empty(0)
        grad_input, grad_offset, grad_weight, grad_mask = map(torch.zeros_like, ctx.saved_tensors)
        given = input, weight, none, none, offset, mask, none
        grads = grad_input, grad_weight, none, grad_offset, grad_mask
        ctx.kernels.conv_backward(*given, *grads, grad.contiguous(), *ctx.options)
        return None, grad_input, grad_offset, grad_weight, grad_mask


def _library(capability):
    """Its name says what it was compiled for."""
    sources = zlib.crc32(f"{MMCV_VERSION}{SOURCES}{BINDING}".encode())
    target = f"torch{torch.__version__}-{sys.implementation.cache_tag}-sm{capability}"
    return BUNDLE / f"{MODULE}-{sources:08x}-{target}.so"


def _capability():
    return "{}.{}".format(*torch.cuda.get_device_capability())


def _ops_folder():
    return unpacked(MMCV_RELEASE) / f"onedl_mmcv-{MMCV_VERSION}/mmcv/ops"


def build(capability):
    # The nvcc on the path may be a wrapper script, far from the toolkit's libraries.
    plan = subprocess.check_output(
        ["nvcc", "--dryrun", "-c", "x.cu"], stderr=subprocess.STDOUT, text=True
    )
    cpp_extension.CUDA_HOME = str(Path(re.findall(r"_HERE_=(.+)", plan)[0]).parent)
    os.environ["TORCH_CUDA_ARCH_LIST"] = capability
    ops = _ops_folder()
    folder = ops / "build"
    shutil.rmtree(folder, ignore_errors=True)  # torch would wait for a killed build's lock
    folder.mkdir()
    binding = folder / "binding.cpp"
    binding.write_text(BINDING)
    kernels = [ops / f"csrc/pytorch/cuda/{name}_cuda.cu" for name in SOURCES]
    # A toolkit that is only a compiler lacks cusparse.h and its like, which torch's wheels bring.
    wheels = Path(cpp_extension.__file__).parents[2].glob("nvidia/*/include")
    cpp_extension.load(
        MODULE,
        [str(path) for path in (binding, *kernels)],
        extra_cuda_cflags=["-DMMCV_WITH_CUDA", *(f"-Xcompiler=-idirafter,{p}" for p in wheels)],
        extra_include_paths=[str(ops / "csrc/common"), str(ops / "csrc/common/cuda")],
        build_directory=str(folder),
    )
    shutil.move(folder / f"{MODULE}.so", _library(capability))


@rival_loader
def load():
    """mmcv's own Python functions over its own kernels."""
    library = _library(_capability())
    if not (library.exists() and MMCV_RELEASE.exists()):
        return not_installed("run `pip install ninja` and `python -m benchmarks.mmcv_ops`")
    spec = spec_from_file_location(MODULE, library)
    extension = module_from_spec(spec)
    spec.loader.exec_module(extension)

    # Empty packages stand in for the rest of mmcv and for mmengine, which only names the device.
    for name in ("mmcv", "mmcv.ops", "mmcv.utils", "mmengine", "mmengine.device"):
        sys.modules[name] = ModuleType(name)
    vars(sys.modules["mmengine.device"]).update(
        is_cuda_available=torch.cuda.is_available, is_musa_available=lambda: False
    )
    sys.modules["mmcv.ops"].__path__ = [str(_ops_folder())]
    sys.modules["mmcv.utils"].ext_loader = SimpleNamespace(load_ext=lambda *_: extension)
    modules = [import_module(f"mmcv.ops.{name}") for name in SOURCES[:3]]
    names = {k: x for module in modules for k, x in vars(module).items()}
    return SimpleNamespace(
        **names,
        deformable_attention=partial(_Deformable.apply, extension),
        modulated_conv=partial(_Convolution.apply, extension),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mmcv_ops", description=__doc__)
    parser.add_argument(
        "--capability",
        default=_capability() if torch.cuda.is_available() else "9.0",
        help="the GPU's compute capability. By default this machine's, or without a GPU 9.0",
    )
    wanted = parser.parse_args().capability
    if not MMCV_RELEASE.exists():
        download_mmcv()
    if not _library(wanted).exists():
        build(wanted)
    print(_library(wanted))
