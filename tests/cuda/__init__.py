"""Tests on `cuda` tensors. `make test` runs them on the null GPU, and on any real one."""
