"""The scene editor in a browser."""
