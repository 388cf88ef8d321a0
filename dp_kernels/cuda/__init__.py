"""CUDA kernels for the usual inputs, which a GPU's table may choose over an op's general one.

In the module of an op family, a function has a kernel's name and arguments. It returns a launcher
for arguments of that layout, or None if the general kernel should run. `sdpa` chooses PyTorch's
attention in place of any kernel of ours.
"""
