"""`train`, and the one training loop that every model uses, with its batches and checkpoints."""
