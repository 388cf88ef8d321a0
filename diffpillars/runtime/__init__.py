"""What surrounds a computation: devices, precision, CUDA graphs, seeds, signals and messages."""
