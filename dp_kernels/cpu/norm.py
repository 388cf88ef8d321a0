"""Launches the C++ normalisation kernels of csrc/norm. `dp_kernels.norm` declares them."""

from dp_kernels.cpu.isa import launcher

group_norm = launcher("_cpu_group_norm")
group_norm_backward = launcher("_cpu_group_norm_backward")
