"""The models that find 3D boxes, and nothing else."""
