"""CUDA kernels for the usual inputs, which a GPU's table may choose over an op's general one.

A function here has a kernel's name and arguments. It returns a launcher for arguments of that
layout, or None if the general kernel should run.
"""
