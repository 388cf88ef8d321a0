"""The functions that users call, and that the commands wrap."""
