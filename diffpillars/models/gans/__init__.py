"""The GANs that generate scenes of separate objects."""
