"""Stored files: weights, migrations of older formats, locks and staged writes."""
