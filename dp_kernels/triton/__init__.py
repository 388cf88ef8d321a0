"""Triton kernels. They are imported when a CUDA tensor first needs one."""
