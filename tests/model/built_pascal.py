"""Builds files in Pascal3D+'s documented layout, since no real annotation file is at hand.

The pixels come from the data set's projection written a second way, with the camera's centre.
"""

import numpy as np
import torch
from scipy.io import savemat

import dp_kernels
from diffpillars import save_image
from diffpillars.datasets.apollo.car_templates import Part, procedural_templates

VOC = "PASCAL/VOCdevkit/VOC2012/ImageSets/Main"
EMPTY = np.zeros((0, 0))
ANCHORS = {  # each one's keypoint on the procedural cars
    **{"left_front_wheel": 50, "left_back_wheel": 37},
    **{"right_front_wheel": 7, "right_back_wheel": 20},
    **{"upper_left_windshield": 48, "upper_right_windshield": 9},
    **{"upper_left_rearwindow": 35, "upper_right_rearwindow": 22},
    **{"left_front_light": 55, "right_front_light": 2},
    **{"left_back_trunk": 32, "right_back_trunk": 25},
}


def cad_model(number):
    """A procedural car with z up and a diagonal of 1, no windows, a seat, and its own topology."""
    templates = procedural_templates()
    x, y, z = templates.vertices[number].double().numpy().T
    shell = np.column_stack([x, -z, y])
    shell /= np.linalg.norm(np.ptp(shell, axis=0))
    faces = templates.faces[templates.parts[number] != Part.GLASS].numpy()
    seat = np.random.default_rng(number).uniform(-0.04, 0.04, (3 * (5 + number), 3))
    faces = np.concatenate([faces, len(shell) + np.arange(len(seat)).reshape(-1, 3)])
    points = {name: shell[templates.keypoints[i]] for name, i in ANCHORS.items()}
    points |= {"left_back_trunk": EMPTY} if number == 3 else {}
    names = np.array([*ANCHORS], dtype=object)
    return {
        "vertices": np.concatenate([shell, seat]),
        "faces": faces + 1.0,
        "pnames": names,
    } | points


def official_projection(view):
    """``[3, 4]``, from a CAD model's frame to the file's pixels."""
    a, e, theta = np.radians([view["azimuth"], view["elevation"], view["theta"]])
    eye = view["distance"] * np.array([np.cos(e) * np.sin(a), -np.cos(e) * np.cos(a), np.sin(e)])
    about_z = np.array([[np.cos(a), np.sin(a), 0], [-np.sin(a), np.cos(a), 0], [0, 0, 1]])
    about_x = np.array([[1, 0, 0], [0, np.sin(e), np.cos(e)], [0, -np.cos(e), np.sin(e)]])
    focal, cos, sin = view["focal"] * view["viewport"], np.cos(theta), np.sin(theta)
    in_plane = np.array([[cos, -sin, view["px"]], [-sin, -cos, view["py"]], [0, 0, 1]])
    return in_plane @ np.diag([focal, focal, -1]) @ about_x @ about_z @ np.c_[np.eye(3), -eye]


def official_pixels(points, view):
    seen = np.c_[points, np.ones(len(points))] @ official_projection(view).T
    return seen[:, :2] / seen[:, 2:]


def viewpoint(azimuth=30, elevation=10, theta=5, distance=24, px=90, py=60, **changes):
    fitted = {"azimuth": azimuth, "elevation": elevation, "theta": theta, "distance": distance}
    rest = {"azimuth_coarse": 22.5, "elevation_coarse": 0, "error": 1.5, "num_anchor": 5}
    return fitted | {"px": px, "py": py, "focal": 1, "viewport": 3000} | rest | changes


def car(model=0, view=None, **changes):
    """An entry of `record.objects`. The last anchor is self-occluded."""
    cad, view = cad_model(model), view or viewpoint()
    outline, anchors = official_pixels(cad["vertices"], view), {}
    for name in ANCHORS:
        is_seen = name != "right_back_trunk" and cad[name].size
        place = official_pixels(cad[name][None], view)[0] if is_seen else EMPTY
        anchors[name] = {"location": place, "status": 1 if is_seen else 2}
    return {
        "class": "car",
        "bbox": np.r_[outline.min(axis=0), outline.max(axis=0)],
        **{"truncated": False, "occluded": False, "difficult": False},
        **{"cad_index": model + 1.0, "anchors": anchors, "viewpoint": view},
    } | changes


def struct_array(rows):
    array = np.empty((1, len(rows)), dtype=[(name, object) for name in rows[0]])
    for i, row in enumerate(rows):
        array[0, i] = tuple(row[name] for name in array.dtype.names)
    return array


def write_annotation(path, objects, size=(120, 200), compressed=True):
    record = {"filename": path.stem, "size": {"width": size[1], "height": size[0], "depth": 3}}
    record["objects"] = struct_array(objects) if objects else EMPTY
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, {"record": record}, do_compression=compressed)


def write_frame(root, name, objects, size=(120, 200)):
    """Each fitted car is painted white, with its windows, by its own camera."""
    write_annotation(root / f"Annotations/{name}.mat", objects, size)
    image = torch.zeros(3, *size)
    for item in objects:
        view = item["viewpoint"]
        if item["class"] == "car" and isinstance(view, dict) and view.get("distance"):
            shell = cad_model(int(item["cad_index"]) - 1)["vertices"]
            from_zero = np.array([[1, 0, -1], [0, 1, -1], [0, 0, 1]]) @ official_projection(view)
            mesh = torch.tensor(shell), procedural_templates().faces
            raster = dp_kernels.rasterize_meshes(*mesh, torch.tensor(from_zero)[None], size)
            image[:, raster.silhouette[0]] = 1
    path = root / f"Images/{name}.{'JPEG' if 'imagenet' in name else 'jpg'}"
    path.parent.mkdir(parents=True, exist_ok=True)
    save_image(image, path)


def write_pascal(root):
    unfitted = car(viewpoint=viewpoint(distance=0), bbox=[150, 5, 190, 25])
    sofa = car(**{"class": "sofa", "anchors": {"seat_up_left": {"location": EMPTY, "status": 0}}})
    pair = car(1, viewpoint(200, 5, -3, 40, 50, 40)), car(2, viewpoint(90, 0, 0, 36, 140, 85))
    frames = {
        "car_imagenet/n01_1": [car()],
        "car_imagenet/n01_2": [car(3, viewpoint(310, 20, 0, 28, 105, 65))],
        "car_pascal/2008_000001": [sofa, *pair, unfitted, car(viewpoint=EMPTY, cad_index=EMPTY)],
        "car_pascal/2008_000002": [car(viewpoint={"azimuth_coarse": 45, "elevation_coarse": 0})],
        "car_pascal/2008_000003": [pair[0], pair[1] | {"occluded": True}, unfitted],
        "car_pascal/2008_000004": [car(truncated=True)],
    }
    for name, objects in frames.items():
        write_frame(root, name, objects, (150, 190) if name.endswith("_2") else (120, 200))
    lists = {
        "Image_sets/car_imagenet_train.txt": "n01_1\n",
        "Image_sets/car_imagenet_val.txt": "n01_2\n",
        f"{VOC}/car_train.txt": "2008_000001  1\n2008_000002  1\n2008_000008 -1\n2008_000009  0\n",
        f"{VOC}/car_val.txt": "2008_000003  1\n2008_000004  1\n2008_000007 -1\n",
    }
    for name, text in lists.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "CAD").mkdir()
    savemat(root / "CAD/car.mat", {"car": struct_array([*map(cad_model, range(4))])})
    return root
