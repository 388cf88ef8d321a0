"""The models that find each object's pose and mesh."""
