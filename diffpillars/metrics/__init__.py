"""Detection and image metrics."""
