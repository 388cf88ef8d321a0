"""Cameras, scenes and the frames between them. The world has z up, and its ground is z = 0."""

from diffpillars.geometry.camera import Camera
from diffpillars.geometry.scene import Scene, SceneObject

__all__ = ["Camera", "Scene", "SceneObject"]
