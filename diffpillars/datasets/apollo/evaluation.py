"""Scores cars by A3DP, from result files or straight from a model, and writes the result files."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from diffpillars.datasets.apollo.labels import read_poses, read_similarities, write_poses
from diffpillars.datasets.apollo.mesh_files import read_car_meshes, read_mesh, write_obj
from diffpillars.errors import InputError, error_context
from diffpillars.files import files_by_stem, read_json, reading
from diffpillars.metrics.a3dp import A3dp, Similarity, SimilarityTable
from diffpillars.metrics.evaluator import Evaluator
from diffpillars.metrics.silhouettes import TOOLKIT_VIEWS, Silhouettes
from diffpillars.runtime.console import progress_bar
from diffpillars.structures import Instances, Prediction, Sample
from diffpillars.structures.meshes import Mesh, apply_poses, undo_poses

# The number of silhouettes and their side in pixels, with `full`.
FULL_VIEWS = 100
FULL_SIDE = 1280
TOOLKIT_SIDE = 512
ERRORS = "translation", "rotation", "vertex", "mean_shape_vertex"  # in metres or degrees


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
    truths = _pose_files(Path(labels))
    answers = _pose_files(Path(results))
    for place, files, others in ((results, answers, truths), (labels, truths, answers)):
        if missing := sorted(others.keys() - files.keys()):
            raise InputError(
                f"{place} has no file for {len(missing)} of the {len(others)} frames, such as "
                f"{missing[0]}.json; one with no cars holds []"
            )

    table = SimilarityTable(read_similarities(Path(similarity))) if similarity else None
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
    for frame in progress_bar(frames, "score", "image", leave=False):
        true = read_poses(truths[frame], scored=False)
        found = read_poses(answers[frame], scored=True)
        if has_own and len(found.ids):
            found, drawn.faces = _with_meshes(found, own / f"{frame}.obj")
        with error_context(f"frame {frame}"):
            last = max([0, *true.ids.tolist(), *found.ids.tolist()])
            if table and last >= len(table.values):
                raise InputError(f"the car_id {last} is not among the table's {len(table.values)}")
            scorer.add(true, found)
    if has_own:
        shapes = "the results' meshes"
    elif meshes:
        shapes = "the ids' meshes"
    else:
        shapes = "the table"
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


def _with_meshes(found: Instances, path: Path) -> tuple[Instances, Tensor]:
    vertices, faces = read_mesh(path)
    count = len(found.ids)
    first = faces[: len(faces) // count]
    if (
        len(vertices) % count
        or len(faces) % count
        or not first.numel()
        or first.max() >= len(vertices) // count
    ):
        raise InputError(f"{path} must hold a mesh of one topology for each of its {count} results")
    return replace(found, vertices=undo_poses(vertices.view(count, -1, 3), found.poses)), first


class A3dpEvaluator(Evaluator):
    """BAAM's A3DP-Abs and A3DP-Rel, and the mean errors of A3DP-Abs's loose matches.

    The errors of vertices are None unless the predicted meshes' `faces` are those of `templates`.
    """

    metric = "baam.A3DP-Abs.mean"
    reads_images = False

    def __init__(self, templates: Mesh, faces: Tensor) -> None:
        meshes = {i: Mesh(each, templates.faces) for i, each in enumerate(templates.vertices)}
        self.scorer = A3dp(Silhouettes(meshes, faces=faces))
        self.errors: list[list[float]] = []
        self.templates = templates.vertices
        self.has_same_faces = faces.equal(templates.faces)
        self.mean_shape = templates.vertices.mean(dim=0)
        self.skipped: dict[str, int] = {}
        """What the data set leaves out of its split, counted by reason."""

    def update(self, sample: Sample, prediction: Prediction) -> None:
        true = sample.instances
        found = prediction.instances
        for i, j, metres, degrees in self.scorer.add(true, found):
            errors = [metres, degrees]
            if self.has_same_faces:
                for shape in (found.vertices[i], self.mean_shape):
                    errors.append(float((shape - self.templates[true.ids[j]]).norm(dim=1).mean()))
            self.errors.append(errors)

    def compute(self) -> dict[str, Any]:
        means = np.mean(self.errors, axis=0).tolist() if self.errors else []
        errors = dict(zip_longest(ERRORS, means))
        figures = self.scorer.figures() | {"matched": len(self.errors), "errors": errors}
        if self.skipped:
            figures["skipped"] = self.skipped
        return figures

    def format(self, figures: dict[str, Any]) -> str:
        return a3dp_table(figures)


def a3dp_table(figures: dict[str, Any]) -> str:
    """The figures of `score_a3dp` or `A3dpEvaluator`, as text for a terminal."""

    def row(title: str, values: Iterable[float]) -> str:
        return f"{title:12}" + "".join(f"{100 * x:7.2f}" if x >= 0 else f"{'-':>7}" for x in values)

    def header(title: str, names: Iterable[str]) -> str:
        return f"\n{title:12}" + "".join(f"{name:>7}" for name in names)

    lines = [f"frames: {figures['frames']}, in percent; c0 is loose and c5 strict"]
    lines += [header("BAAM's", figures["baam"]["A3DP-Abs"])]
    lines += [row(name, levels.values()) for name, levels in figures["baam"].items()]
    if shapes := figures.get("baam_shapes"):
        lines += [f"Their shape similarities come from {shapes}."]
    if toolkit := figures.get("apolloscape"):
        lines += [header("", toolkit["metrics"]), row("The toolkit", toolkit["metrics"].values())]
    if figures.get("matched"):
        lines += [f"\nMean errors of the {figures['matched']} loose matches, in metres and degrees"]
        errors = {name: x for name, x in figures["errors"].items() if x is not None}
        lines += [f"{name.replace('_', ' '):19}{x:7.3f}" for name, x in errors.items()]
    if skipped := figures.get("skipped"):
        lines += [f"\nThe split leaves out {skipped_text(skipped)}."]
    return "\n".join(lines)


def skipped_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{reason} ({count})" for reason, count in counts.items())


def _write_pose_file(sample: Sample, prediction: Prediction, path: Path) -> None:
    write_poses(prediction.instances, path)


def _write_mesh_file(sample: Sample, prediction: Prediction, path: Path) -> None:
    _, found, faces = prediction
    assert faces is not None
    write_obj(Mesh(apply_poses(found.vertices, found.poses), faces), path)


RESULT_FILES = {"car_poses/{}.json": _write_pose_file, "meshes/{}.obj": _write_mesh_file}
