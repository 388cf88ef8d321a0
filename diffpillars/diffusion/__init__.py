"""Gaussian diffusion. Equation numbers are those of the DiffusionPillars supplement."""
