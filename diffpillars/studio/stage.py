"""The 3D view: a box for each object, a handle on the selected one, and the camera."""

import math
from collections.abc import Callable

import numpy as np
import viser
from scipy.spatial.transform import Rotation

from diffpillars.studio.editor import Draft
from diffpillars.viz.drawing import Colors


def _turned(yaw: float) -> tuple[float, float, float, float]:
    return math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2)


class Stage:
    def __init__(
        self, server: viser.ViserServer, colors: Colors, select: Callable[[int], None]
    ) -> None:
        self.server, self.colors, self.select = server, colors, select
        self.boxes: list[viser.BoxHandle] = []
        server.scene.configure_environment_map(None)
        server.scene.add_light_ambient("/light", intensity=1.5)
        server.scene.add_grid("/ground", 12, 12, shadow_opacity=0)
        self.camera = server.scene.add_camera_frustum(
            "/camera", 1.0, 1.0, scale=0.25, thickness=0.01, color=(120, 120, 120)
        )
        self.handle = server.scene.add_transform_controls(
            "/handle", scale=1.6, line_width=4, active_axes=(True, True, False), depth_test=False
        )

    @property
    def place(self) -> tuple[float, float, float]:
        """The handle's x, y and yaw."""
        (x, y, _), (w, _, _, z) = self.handle.position.tolist(), self.handle.wxyz.tolist()
        return x, y, math.remainder(2 * math.atan2(z, w), math.tau)

    def show(self, draft: Draft, is_dragging: bool) -> None:
        objects, camera = draft.scene.objects, draft.shown.camera
        while len(self.boxes) > len(objects):
            self.boxes.pop().remove()
        for index in range(len(self.boxes), len(objects)):
            self.boxes.append(self.server.scene.add_box(f"/boxes/{index}", opacity=1.0))
            self.boxes[index].on_click(lambda _, index=index: self.select(index))  # type: ignore[misc]
        for index, (box, item) in enumerate(zip(self.boxes, objects, strict=True)):
            box.position, box.dimensions, box.wxyz = (
                item.box[:3],
                item.box[3:6],
                _turned(item.box[6]),
            )
            red, green, blue = (round(255 * share) for share in self.colors[item.label])
            box.color, box.opacity = (red, green, blue), 0.95 if index == draft.selected else 0.5

        self.handle.visible = bool(objects)
        if objects and not is_dragging:
            x, y, z, _, _, dz, yaw = objects[draft.selected].box
            above = x, y, z + 0.55 * dz  # within the box, the box would take its clicks
            self.handle.position, self.handle.wxyz = above, _turned(yaw)
        self.camera.position, self.camera.aspect = camera.position, camera.width / camera.height
        self.camera.wxyz = np.roll(Rotation.from_matrix(camera.rotation).inv().as_quat(), 1)
        self.camera.fov = 2 * math.atan(camera.height / 2 / camera.focal[1])

    def look(
        self, eye: viser.CameraHandle | viser.InitialCameraConfig, draft: Draft, from_above: bool
    ) -> None:
        """From behind the scene's camera, or straight down with that camera at the bottom."""
        x, y, z = draft.shown.camera.position
        eye.position = (
            (x / 20, y / 20, 1.5 * math.hypot(x, y, z)) if from_above else (1.3 * x, 1.3 * y, 2 * z)
        )
        eye.look_at, eye.fov = (0, 0, 0), 0.7
