from pathlib import Path
from typing import Annotated

import tyro

import diffpillars
from diffpillars.cli.options import Force, MinScore, ModelOptions, Overwrite, command

Intrinsics = Annotated[
    tuple[float, float, float, float] | None, tyro.conf.arg(metavar="FX FY CX CY")
]


def detect(
    images: tyro.conf.Positional[tuple[Path, ...]] = (),
    *,
    out: Path,
    options: ModelOptions,
    data: Path | None = None,
    split: str = "val",
    camera: Path | None = None,
    intrinsics: Intrinsics = None,
    focal: float | None = None,
    fov: float | None = None,
    limit: int | None = None,
    min_score: MinScore = None,
    pictures: bool = False,
    video: bool = False,
    force: Force = False,
    resume: bool = False,
    overwrite: Overwrite = False,
) -> None:
    """Writes a scene file, OUT/<image stem>.json, for each image.

    With KITTI's data or calibration, it also writes the official OUT/data/<image stem>.txt.
    BAAM and GSNet also write official results to OUT/car_poses, meshes to OUT/meshes, and pictures
    to OUT/overlays and OUT/above.

    If an image cannot be read, or is refused as no CLEVR scene, the others are still done.
    The command names it, and exits with 1.

    Args:
        images: Image files, folders of them, or videos. A frame's stem is like clip_000012.
        out: The folder for the scene files.
        data: A data set's folder, in place of image files. It gives the cameras.
        split: The split of --data.
        camera: The images' camera: our JSON, a scene file, or a file of KITTI, COLMAP, ROS or
            OpenCV. Without one, DiffusionPillars estimates it, and BAAM and GSNet assume theirs.
        intrinsics: In place of --camera, a level camera with these values of OpenCV's K.
        focal: In place of --camera, a level camera with this focal length in pixels.
        fov: In place of --camera, a level camera that sees this many degrees from side to side.
        limit: Take only this many images or frames, from the first.
        pictures: Also draw the boxes in the image and from above, and a --bca model's scores,
            as OUT/pictures/<image stem>.png.
        video: Also draw the boxes onto each video, as OUT/videos/<its stem>.mp4.
        resume: Continue an interrupted command, and skip the images that have their results.
    """
    from diffpillars.api.detection import ImagesFailed  # so that --help does not load PyTorch

    failure = None
    try:
        summary = diffpillars.detect(
            options.load(),
            images,
            out=out,
            data=data,
            split=split,
            camera=camera,
            intrinsics=intrinsics,
            focal=focal,
            fov=fov,
            limit=limit,
            min_score=min_score,
            pictures=pictures,
            video=video,
            force=force,
            resume=resume,
            overwrite=overwrite,
            **options.sampling,
        )
    except ImagesFailed as error:
        summary = error.summary
        failure = error
    if summary.scenes:
        print(f"Wrote {len(summary.scenes)} scene file(s) with {summary.objects} objects to {out}")
        if summary.folders:
            print(f"The other results are in {', '.join(map(str, summary.folders))}")
    if summary.assumed_camera:
        print("The images have no camera of their own, so the model's nominal camera was assumed.")
    if summary.estimated_camera:
        print("The images have no camera of their own, so each one's camera was estimated.")
    if failure:
        raise failure


main = command("detect", detect)
