"""Runs other libraries' code on our ops.

`install()` stands in for their compiled modules, so that they run unmodified. The modules `mmcv`,
`pcdet`, `mmdet3d`, `pytorch3d`, `deformable_detr` and `bev` have their functions, with their names,
arguments and result shapes. None needs the library that it is named after, and all run on the CPU.
"""

from dp_kernels.compat._install import install

__all__ = ["install"]
