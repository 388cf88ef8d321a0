"""Which kernels and tile sizes each GPU uses, and `tune`, which chooses them by timing."""
