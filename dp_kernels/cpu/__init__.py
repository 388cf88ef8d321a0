"""The CPU launchers of the ops that use Triton on a GPU."""
