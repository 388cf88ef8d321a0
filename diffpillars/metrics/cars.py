"""Scores cars: result files by A3DP, and a model's own output with its mean errors beside that."""

from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from diffpillars.data.apollo_files import read_poses, read_similarities
from diffpillars.data.meshes import read_car_meshes, read_mesh
from diffpillars.errors import InputError, concerning
from diffpillars.files import files_by_stem, read_json, reading
from diffpillars.geometry.cars import Cars, Mesh, unposed
from diffpillars.metrics.a3dp import A3dp, Similarity, Table
from diffpillars.metrics.silhouettes import TOOLKIT_VIEWS, Silhouettes

FULL_VIEWS, FULL_SIDE, TOOLKIT_SIDE = 100, 1280, 512
ERRORS = "translation", "rotation", "vertex", "mean_shape_vertex"  # metres, but for the degrees


def score_a3dp(
    labels: str | Path,
    results: str | Path,
    similarity: str | Path | None = None,
    meshes: str | Path | None = None,
    full: bool = False,
) -> dict[str, Any]:
    """The figures of `diffpillars score a3dp --json`, for the same arguments."""
    if not (similarity or meshes) or (full and not meshes):
        raise InputError("give --similarity, the toolkit's table, or --meshes, which --full needs")
    truths, answers = _pose_files(Path(labels)), _pose_files(Path(results))
    for place, files, others in ((results, answers, truths), (labels, truths, answers)):
        if missing := sorted(others.keys() - files.keys()):
            raise InputError(
                f"{place} has no file for {len(missing)} of the {len(others)} frames, such as "
                f"{missing[0]}.json; one with no cars holds []"
            )

    table = Table(read_similarities(Path(similarity))) if similarity else None
    true_meshes = read_car_meshes(Path(meshes)) if meshes else {}
    drawn = (
        Silhouettes(true_meshes, views=FULL_VIEWS, side=FULL_SIDE)
        if full
        else Silhouettes(true_meshes)
    )
    baam: Similarity = table if table and not meshes else drawn
    scorer = A3dp(baam, table or Silhouettes(true_meshes, TOOLKIT_VIEWS, side=TOOLKIT_SIDE))
    folder = next(iter(answers.values())).parent.resolve()
    own = folder.with_name("meshes")  # as `detect` lays them out
    has_own = meshes and folder.name == "car_poses" and own.is_dir() and not own.samefile(meshes)
    frames = sorted(truths, key=lambda stem: truths[stem].name)
    for frame in tqdm(frames, desc="score", unit="image", disable=None, leave=False):
        true, found = (
            read_poses(truths[frame], scored=False),
            read_poses(answers[frame], scored=True),
        )
        if has_own and len(found.ids):
            found, drawn.faces = _with_meshes(found, own / f"{frame}.obj")
        with concerning(f"frame {frame}"):
            if table and (last := max([0, *true.ids.tolist(), *found.ids.tolist()])) >= len(
                table.values
            ):
                raise InputError(f"the car_id {last} is not among the table's {len(table.values)}")
            scorer.add(true, found)
    shapes = "the results' meshes" if has_own else "the ids' meshes" if meshes else "the table"
    return scorer.figures() | {"baam_shapes": shapes}


def _pose_files(folder: Path) -> dict[str, Path]:
    """The folder's own pose files, or else those in its car_poses.

    A pose file holds a list, unlike the scene files that `detect` writes beside car_poses.
    """
    files = files_by_stem(folder, "car_poses", "", suffixes=(".json",))
    for path in (folder / file.name for file in files.values()):
        if path.exists() and path not in files.values():
            with reading(path, "pose file"):
                is_list = isinstance(read_json(path), list)
            return files_by_stem(folder, "", suffixes=(".json",)) if is_list else files
    return files


def _with_meshes(found: Cars, path: Path) -> tuple[Cars, Tensor]:
    (vertices, faces), count = read_mesh(path), len(found.ids)
    first = faces[: len(faces) // count]
    if (
        len(vertices) % count
        or len(faces) % count
        or not first.numel()
        or first.max() >= len(vertices) // count
    ):
        raise InputError(f"{path} must hold a mesh of one topology for each of its {count} results")
    return found._replace(vertices=unposed(vertices.view(count, -1, 3), found.poses)), first


def score_cars(
    frames: Iterable[tuple[Cars, Cars]], templates: Mesh, faces: Tensor
) -> dict[str, Any]:
    """Of true and found cars. The errors are means over the matches of A3DP-Abs's loose level.

    Those of vertices are None unless the found meshes' `faces` are the templates'.
    """
    meshes = {i: Mesh(vertices, templates.faces) for i, vertices in enumerate(templates.vertices)}
    scorer, mean, errors = (
        A3dp(Silhouettes(meshes, faces=faces)),
        templates.vertices.mean(dim=0),
        [],
    )
    for true, found in frames:
        for i, j, *pose_errors in scorer.add(true, found):
            mesh = templates.vertices[true.ids[j]]
            gaps = (float((x - mesh).norm(dim=1).mean()) for x in (found.vertices[i], mean))
            errors.append([*pose_errors, *(gaps if faces.equal(templates.faces) else ())])
    means = np.mean(errors, axis=0).tolist() if errors else []
    return scorer.figures() | {
        "matched": len(errors),
        "errors": dict(zip_longest(ERRORS, means)),
    }
