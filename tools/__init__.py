"""Scripts for a release or a measurement."""
