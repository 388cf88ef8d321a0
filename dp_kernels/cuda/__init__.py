"""CUDA kernels on tensor cores, which take the place of Triton's for the usual 16-bit inputs.

A function here has a kernel's name and arguments. It returns a launcher for arguments of that
layout, or None if Triton's kernel should run.
"""
