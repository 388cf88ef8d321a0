"""A camera's JSON file, and the advice for users who have none."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffpillars.files import read_json

LEVEL_CAMERAS = (
    "`detect` makes a level camera of --intrinsics, --focal or --fov. In Python, "
    "Camera.from_opencv with no R and t makes one, as does Camera.from_fov"
)
OTHER_CAMERAS = (
    f"{LEVEL_CAMERAS}. For any other camera, "
    "Camera.from_opencv(K, R, t, width=..., height=...).save('camera.json') in Python writes a "
    "file that is read"
)


def read_camera_fields(path: Path, required: Sequence[str]) -> dict[str, Any]:
    """A camera's fields, from its own file or from a scene file. Call it within `reading`."""
    accepted = (
        f"A diffpillars camera is a scene file, or JSON with the fields {', '.join(required)}. "
        "COLMAP's, ROS's and OpenCV's files are read too, and `detect` reads KITTI's calibration "
        f"(.txt). {OTHER_CAMERAS}"
    )
    try:
        content = read_json(path)
    except ValueError as error:
        cause = error if path.suffix.lower() == ".json" else "it is not JSON"
        raise ValueError(f"{cause}. {accepted}") from error
    given = content.get("camera", content) if isinstance(content, dict) else None
    fields = given if isinstance(given, dict) else {}
    if missing := [name for name in required if name not in fields]:
        raise ValueError(f"it is not a diffpillars camera, as it has no `{missing[0]}`. {accepted}")
    return fields
