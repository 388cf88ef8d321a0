"""Scores the bundled weights on pictures in many forms: `python -m tools.score_pictures DIR`."""

import random
from collections import Counter
from pathlib import Path

import torch
import tyro
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

import dp_kernels
from diffpillars import Clevr, DiffusionPillars, InputError, Sample, Scene, UnexplainedImage
from diffpillars.images import to_bytes
from diffpillars.models.scenes.diffusion_pillars.pictures.crops import lie_inside
from diffpillars.structures.geometry import rotate_z
from tools.picture_forms import CROPS, WHOLE_FRAMES, WITH_CAMERAS, Picture

FORMS = WHOLE_FRAMES | CROPS | WITH_CAMERAS
MIN_IOU = 0.5
MAX_HEIGHT_ERROR = 0.15


def is_right(found: Scene, true: Scene, needed: Tensor, may_shift: bool = False) -> bool:
    """Whether every found object is a true one, and every true one that is `needed` was found.

    Objects are paired by where their own cameras show them, so the found camera must fit the
    picture. A scene with an estimated camera is first turned to the true camera's azimuth.
    """
    if not found.objects:
        return not needed.any()
    places, true_places = (x.camera.project(x.boxes[:, :3].double()) for x in (found, true))
    radii = true.camera.focal[0] * true.boxes[:, 5] / 2 / true_places[:, 2]
    gaps = torch.cdist(places[:, :2], true_places[:, :2]) / radii
    rows, columns = linear_sum_assignment(gaps.clamp(max=1))
    if len(rows) < len(found.objects) or needed[columns].sum() < needed.sum():
        return False

    boxes = found.boxes.float()
    true_boxes = true.boxes[columns].float()
    if found.camera.estimated:
        angle = torch.tensor(true.camera.heading - found.camera.heading)
        boxes[:, :3] = rotate_z(boxes[:, :3], angle)
        boxes[:, 6] += angle
    if may_shift:
        boxes[:, :2] += (true_boxes - boxes)[:, :2].mean(dim=0)
    return bool(
        list(found.labels) == [true.labels[column] for column in columns]
        and gaps[rows, columns].max() < 1
        and (boxes[:, 5] / true_boxes[:, 5] - 1).abs().max() <= MAX_HEIGHT_ERROR
        and dp_kernels.box_iou_3d(boxes, true_boxes).diagonal().min() >= MIN_IOU
    )


def outcome(model: DiffusionPillars, sample: Sample, form: str, seed: int = 0) -> str:
    """Whether the sample's picture in this form is "right", "wrong" or "refused"."""
    plain = Picture(to_pil_image(to_bytes(sample.image)), sample.camera)
    image, camera = FORMS[form](plain, random.Random(seed))
    try:
        found = model.reconstruct(image, camera if form in WITH_CAMERAS else None)
    except UnexplainedImage:
        return "refused"
    true = Scene(camera, (), sample.scene.objects)
    needed = torch.ones(len(true.objects), dtype=torch.bool)
    if form in CROPS:
        needed = lie_inside(true)
    return "right" if is_right(found, true, needed, may_shift=form in CROPS) else "wrong"


def main(
    data: tyro.conf.Positional[Path],
    split: str = "val",
    limit: int = 100,
    forms: tuple[str, ...] = ("",),
) -> None:
    """Prints how many pictures of each form are found rightly, found wrongly, and refused.

    Args:
        data: A folder in CLEVR's layout, with pictures of 480 x 320: official or generated ones.
        split: The split to read.
        limit: Score only this many images, from the first.
        forms: Score only the forms whose names contain one of these words.
    """
    try:
        dataset = Clevr(data, split)
    except InputError as error:
        raise SystemExit(f"Nothing was measured: {error}") from error
    model = DiffusionPillars.from_pretrained()
    samples = [dataset.read(index) for index in range(min(limit, len(dataset)))]
    print("| Form | Right | Wrong | Refused |\n|---|---|---|---|")
    for form in FORMS:
        if any(word in form for word in forms):
            counts = Counter(outcome(model, x, form, seed) for seed, x in enumerate(samples))
            cells = form, counts["right"], counts["wrong"], counts["refused"]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
