"""Metrics as pure functions, and the `Evaluator` interface that collects them over a data set."""
