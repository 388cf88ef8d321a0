"""Small repairs to other packages. Each runs on its module once that has been imported."""

import collections.abc
import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dp_kernels.compat import mmcv
from dp_kernels.compat._checkpoints import load_as_data
from dp_kernels.compat._stand_ins import rays
from dp_kernels.compat._stand_ins.module import StandIn, is_stand_in


def restore_numpy_aliases(numpy: Any) -> None:
    """NumPy has removed `np.int` and its kin, and `np.in1d`."""

    def in1d(values: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.isin(values, *args, **kwargs).ravel()

    aliases = {"int": int, "float": float, "object": object, "str": str, "in1d": in1d}
    for name, alias in aliases.items():
        vars(numpy).setdefault(name, alias)


def restore_collections_aliases(module: Any) -> None:
    """Python has moved these to `collections.abc`."""
    for name in ("Iterable", "Mapping", "Sequence"):
        vars(module).setdefault(name, getattr(collections.abc, name))


def restore_torch_aliases(linear: Any) -> None:
    """MonoDETR's test of the version takes torch 2 for one that had these names."""
    vars(linear).setdefault("_LinearWithBias", linear.NonDynamicallyQuantizableLinear)
    sys.modules.setdefault("torch._overrides", torch.overrides)


def scatter_to_devices(functions: Any) -> None:
    """mmcv 1.x asks for a stream by a GPU's index, where torch now wants a device."""
    get_stream = functions._get_stream

    def get_stream_by_index(device: int | torch.device) -> Any:
        return get_stream(torch.device("cuda", device) if isinstance(device, int) else device)

    functions._get_stream = get_stream_by_index


def forget_replicated_tensors(distributed: Any) -> None:
    """mmcv 1.x's distributed wrapper reads the switch of a feature that torch has removed."""
    distributed.MMDistributedDataParallel._use_replicated_tensor_module = False


def load_checkpoints_as_data(checkpoint: Any) -> None:
    """`torch.load` now refuses what mmcv and mmengine save beside the weights.

    A download, by contrast, is still unpickled in full unless told otherwise. It needs a second
    try of its own, because the processes meet at a barrier before all but the first read it.
    """
    checkpoint.load_url = partial(load_as_data, checkpoint.load_url, weights_only=True)
    loader = checkpoint.CheckpointLoader
    loader.load_checkpoint = staticmethod(partial(load_as_data, loader.load_checkpoint))


def find_packages_by_import(package_utils: Any) -> None:
    """mmengine finds a config such as `mmdet3d::…` with `pkg_resources`, which is gone."""

    def is_installed(package: str) -> bool:
        spec = find_spec(package)
        return spec is not None and spec.origin is not None

    def get_installed_path(package: str) -> str:
        spec = find_spec(package)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"{package} is not installed", name=package)
        return str(Path(spec.origin).parent)

    if find_spec("pkg_resources") is None:
        package_utils.is_installed = is_installed
        package_utils.get_installed_path = get_installed_path


def accept_non_blocking(module: Any) -> None:
    """DETR3D needs mmdet 3.0.0rc5, whose preprocessor lacks a keyword that mmdet3d passes."""
    initialize = module.DetDataPreprocessor.__init__

    def with_non_blocking(self: Any, *args: Any, non_blocking: bool = False, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        self._non_blocking = non_blocking

    if "non_blocking" not in inspect.signature(initialize).parameters:
        module.DetDataPreprocessor.__init__ = with_non_blocking


def replace_differentiable_overlaps(module: Any) -> None:
    """mmcv compiles only a sort of vertices for these, so we stand in for the whole functions."""
    if is_stand_in(module.ext_module):
        module.diff_iou_rotated_2d = mmcv.diff_iou_rotated_2d
        module.diff_iou_rotated_3d = mmcv.diff_iou_rotated_3d


def skip_compiling_dvr(cpp_extension: Any) -> None:
    """RayIoU compiles `dvr` on import. Its ancestor of that name finds no voxels, and is left."""
    compile_and_load = cpp_extension.load

    @wraps(compile_and_load)
    def load(name: str, sources: str | list[str], *args: Any, **kwargs: Any) -> Any:
        paths = map(Path, [sources] if isinstance(sources, str) else sources)
        if name != "dvr" or not any(b"coord_index" in path.read_bytes() for path in paths):
            return compile_and_load(name, sources, *args, **kwargs)
        loader = StandIn({"render_forward": rays.render_forward})
        module = module_from_spec(ModuleSpec(name, loader))
        loader.exec_module(module)
        return module

    cpp_extension.load = load


MENDS: dict[str, Callable[[Any], None]] = {
    "collections": restore_collections_aliases,
    "mmcv.ops.diff_iou_rotated": replace_differentiable_overlaps,
    "mmcv.parallel._functions": scatter_to_devices,
    "mmcv.parallel.distributed": forget_replicated_tensors,
    "mmcv.runner.checkpoint": load_checkpoints_as_data,
    "mmdet.models.data_preprocessors.data_preprocessor": accept_non_blocking,
    "mmengine.runner.checkpoint": load_checkpoints_as_data,
    "mmengine.utils.package_utils": find_packages_by_import,
    "numpy": restore_numpy_aliases,
    "torch.nn.modules.linear": restore_torch_aliases,
    "torch.utils.cpp_extension": skip_compiling_dvr,
}
