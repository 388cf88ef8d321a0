"""The machinery that all ops share. Nothing in it is public."""
