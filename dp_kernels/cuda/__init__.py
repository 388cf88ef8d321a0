"""CUDA kernels for the usual inputs, which run in place of an op's general one if its table says so.

A function here has a kernel's name and arguments. It returns a launcher for arguments of that
layout, or None if the general kernel should run.
"""
