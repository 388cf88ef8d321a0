"""CPU kernels that combine csrc with the matrix products and attention that torch has tuned."""
