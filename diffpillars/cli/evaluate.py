from json import dumps
from pathlib import Path

import diffpillars
from diffpillars.cli.options import AllObjects, Classes, Json, MinScore, ModelOptions, command


def evaluate(
    data: Path,
    options: ModelOptions,
    split: str = "val",
    limit: int | None = None,
    no_render: bool = False,
    no_camera: bool = False,
    edits: int = 50,
    classes: Classes = (),
    iou: float | None = None,
    all_objects: AllObjects = False,
    min_score: MinScore = None,
    json: Json = False,
) -> None:
    """Scores boxes (AP in percent, R40), and renders and edits (PSNR and SSIM at 192 x 128).

    KITTI and ApolloCar3D are scored by their own rules, as `diffpillars score` does.

    Args:
        data: A data set in CLEVR's, KITTI's, ApolloCar3D's or Pascal3D+'s layout, or images with
            scene files.
        split: The split to score.
        limit: Score only this many images, from the first.
        no_render: Skip the renders and the edits.
        no_camera: Let the model estimate each camera, and score the boxes after turning them to
            the true camera's azimuth. No renders are scored.
        edits: In generated data, the number of scenes whose edits are scored.
        iou: The overlap that a match must exceed. By default 0.7, or KITTI's own for each class.
    """
    figures = diffpillars.evaluate(
        options.load(),
        data,
        split,
        limit=limit,
        render=not no_render,
        cameras=not no_camera,
        edits=edits,
        classes=classes,
        iou=iou,
        min_score=min_score,
        all_objects=all_objects,
        **options.sampling,
    )
    print(dumps(figures, indent=2) if json else figures.table())


main = command("evaluate", evaluate)
