"""The published systems, and their weights files."""
