"""Finds and pairs the label and result files of the frames that are to be scored."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from diffpillars.datasets.kitti.labels import KittiObjects, read_objects
from diffpillars.datasets.text_rows import read_split
from diffpillars.errors import InputError
from diffpillars.files import files_by_stem

Files = dict[str, Path]  # of one folder, by frame id


class Folders(NamedTuple):
    frames: int
    labels: KittiObjects
    results: KittiObjects
    are_same: bool  # the labels are their own results
    notes: list[str]  # on files that were passed over
    paths: tuple[Path, ...]  # of the labels, the results and the split


def find_split(labels: Path, split: str | Path) -> Path:
    """The list of a split, which is given as its file or as its name in KITTI's ImageSets."""
    path = Path(split)
    if path.is_file() or path.suffix or len(path.parts) != 1:
        return path
    labels = labels.absolute()
    near = [labels, *labels.parents[:2], *labels.resolve().parents[:2]]
    lists = {file.stem: file for place in reversed(near) for file in place.glob("ImageSets/*.txt")}
    if not lists:
        raise InputError(f"there is no ImageSets near {labels}: give --split a list's file")
    if path.name not in lists:
        raise InputError(f"there is no split {split}: the splits are {', '.join(sorted(lists))}")
    return lists[path.name]


def read_folders(labels: Path, results: Path, split: Path | None) -> Folders:
    """Reads the frames that `split` lists, or else every frame that has a label file.

    A folder's own files are read before those of its subfolder, which is label_2 or data. A file
    that is not named for a frame, such as a list or a log, does not count.
    """
    label_places = _places(labels, ".", "label_2")
    result_places = _places(results, ".", "data", "label_2")
    if labels.samefile(results):  # files beside label_2 can only be the results
        label_places = label_places[-1:]
    answered = {frame for files in result_places for frame in files}
    label_files = max(label_places, key=lambda files: len(answered & files.keys()))
    frames = list(label_files) if split is None else read_split(split)
    answers = (files for files in result_places if not files.keys().isdisjoint(frames))
    result_files = next(answers, result_places[0])

    true = read_objects(
        _paths(label_files, frames, "the split lists frames without labels"), scored=False
    )
    are_same = _folder(label_files).samefile(_folder(result_files))
    advice = "write an empty file if nothing was detected, or give a split"
    found = true if are_same else read_objects(_paths(result_files, frames, advice), scored=True)
    used = _folder(label_files), _folder(result_files)
    notes = [
        f"Read the files in {read}, and not those for the same frames in {_folder(files)}."
        for read, places in zip(used, (label_places, result_places), strict=True)
        for files in places
        if not files.keys().isdisjoint(frames) and not any(map(_folder(files).samefile, used))
    ]
    paths = [*label_files.values(), *result_files.values()]
    if split is not None:
        paths.append(split)
    return Folders(len(frames), true, found, are_same, notes, tuple(paths))


def _places(folder: Path, *inner: str) -> list[Files]:
    """The text files of each of the `inner` folders that has any. Raises if none has."""
    filled = [name for name in inner if any((folder / name).glob("[!.]*.[tT][xX][tT]"))]
    return [files_by_stem(folder, name) for name in filled] or [files_by_stem(folder, *inner)]


def _folder(files: Files) -> Path:
    return next(iter(files.values())).parent


def _paths(files: Files, frames: Sequence[str], advice: str) -> list[Path]:
    if missing := [frame for frame in frames if frame not in files]:
        raise InputError(
            f"{_folder(files)} has no file for {len(missing)} of the {len(frames)} frames, "
            f"such as {missing[0]}.txt: {advice}"
        )
    return [files[frame] for frame in frames]
