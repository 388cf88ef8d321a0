"""What surrounds a computation: devices, seeds, signals and messages."""
