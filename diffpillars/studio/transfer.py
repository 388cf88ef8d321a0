"""Carries a draft's edits over to the objects that another camera finds in the same image."""

import cmath
from dataclasses import replace

import torch
from scipy.optimize import linear_sum_assignment

from diffpillars.structures import Scene, SceneObject
from diffpillars.studio.draft import (
    COLUMNS,
    Coordinate,
    Draft,
    Photo,
    Track,
    free_color,
    new_id,
    with_coordinates,
)


def transfer_edits(draft: Draft, old: Photo, found: Scene) -> Draft:
    """The draft in the world of `found`, the scene that a new camera gives for the `old` photo.

    Each object takes its newly found box and appearance, and is then moved and turned as before,
    as seen from the camera. Typed coordinates keep their values. Copies, deletions and sampled
    objects stay. An object that is no longer found stays only if it was edited, and a new one is
    appended. The draft gets a new id, since a place in the old world means nothing in the new one.
    """
    matches, sources = _matches(old.found, found), list(found.objects)
    new = sorted({*range(len(sources))} - {*matches.values()})
    turn = cmath.rect(1, found.camera.heading - old.found.camera.heading)
    objects, tracks, selected = list[SceneObject](), list[Track](), 0

    def carried(item: SceneObject) -> SceneObject:
        """The object where the new camera sees it as the old one did."""
        eye, old_eye = (complex(*x.camera.position[:2]) for x in (found, old.found))
        return _at(item, eye + turn * (_place(item) - old_eye), cmath.phase(turn))

    for index, (item, track) in enumerate(zip(draft.scene.objects, draft.tracks, strict=True)):
        if track.source is None:
            before, after = item, carried(item)
        else:
            before = old.found.objects[track.source]
            if track.source not in matches:
                if item == before and not track.is_copy:
                    continue
                matches[track.source] = len(sources)
                sources.append(carried(before))
            track = replace(track, source=(source := matches[track.source]))
            after = sources[source]
        dragged = _taking(item, track.typed, before)
        place = _place(after) + turn * (_place(dragged) - _place(before))
        moved = _at(after, place, item.box[6] - before.box[6])
        selected = len(objects) if index == draft.selected else selected
        objects.append(_taking(moved, track.typed, item))
        tracks.append(track)

    for source in new:
        objects.append(sources[source])
        tracks.append(Track(free_color(tracks), source))
    photo = replace(old, found=replace(found, objects=tuple(sources)))
    scene = replace(found, objects=tuple(objects))
    return replace(
        draft, photo=photo, scene=scene, tracks=tuple(tracks), selected=selected, id=new_id()
    )


def _matches(old: Scene, new: Scene) -> dict[int, int]:
    """The old objects' numbers in the new scene, for those whose centres agree in the image."""
    (u, v, depth), seen = (x.camera.project(x.boxes[:, :3]).T for x in (old, new))
    radius = old.camera.focal[0] * old.boxes[:, 3:6].mean(dim=1) / (2 * depth.abs())
    distances = torch.hypot(u[:, None] - seen[0], v[:, None] - seen[1]) / radius[:, None]
    costs = distances.nan_to_num(1).clamp(max=1).numpy()
    pairs = zip(*linear_sum_assignment(costs), strict=True)
    return {int(i): int(j) for i, j in pairs if costs[i, j] < 1}


def _taking(item: SceneObject, names: frozenset[Coordinate], other: SceneObject) -> SceneObject:
    """The object with these coordinates of another."""
    return with_coordinates(item, {name: other.box[COLUMNS[name]] for name in names})


def _place(item: SceneObject) -> complex:
    """x + iy, so that a product turns it."""
    return complex(*item.box[:2])


def _at(item: SceneObject, place: complex, turn: float) -> SceneObject:
    """The object in this place, and turned by this many radians."""
    return with_coordinates(item, {"x": place.real, "y": place.imag, "yaw": item.box[6] + turn})
