"""Data sets. Each reads or generates its samples, and knows how a model is scored on them."""
