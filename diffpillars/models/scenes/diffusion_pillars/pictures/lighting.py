"""Finds a scene's scale from the light on its floor.

A scene and its camera can grow together without moving anything in the picture. But CLEVR's lamps
have known powers and its backdrop has a known curve, so only one scale gives the floor its shading.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.datasets.clevr.tracing import LAMP_POSITIONS, TraceInput, trace
from diffpillars.models.scenes.diffusion_pillars.pictures.alignment import gray_solids, robust_step
from diffpillars.structures import Scene, Size
from diffpillars.structures.geometry import rotate_z

# The unknowns' standard deviations under CLEVR's jitter: the logarithm of the scale, the azimuth
# in radians, and the three lamps' positions. The last is for the logarithm of the picture's gain.
SPREADS = np.array([0.026, 0.04, *9 * [0.58], 0.01])
# These were chosen on generated validation scenes.
SIZE = Size(64, 96)  # of the traced pictures
CELL = 4  # the side of the patches that are compared, in their pixels
SAMPLES = 4  # paths per pixel
ROUNDS = 2
STEP = 0.3  # of the finite differences, in standard deviations
PATCH_ERROR = 0.004
OUTLIER = 0.003


def distance_by_light(image: Tensor, scene: Scene, usual: float) -> float:
    """The camera's distance from the origin, which is near `usual`, for a whole frame's scene."""
    scene = replace(scene, camera=scene.camera.with_size(SIZE))
    given = F.adaptive_avg_pool2d(image, scene.camera.size).cpu()
    moves = np.subtract(scene.lamps, LAMP_POSITIONS)[:3].ravel()
    unknowns = np.array([0, 0, *moves, 0]) / SPREADS
    for _ in range(ROUNDS):
        tried = [unknowns + STEP * way for way in np.eye(len(unknowns))[:-1]]
        shots = [_shot(scene, usual, SPREADS * each) for each in (unknowns, *tried)]
        rough, _, masks = trace(shots, SAMPLES)  # one seed, so their noise cancels
        drawn = trace(shots[:1], 4 * SAMPLES).image * math.exp(SPREADS[-1] * unknowns[-1])
        changes = torch.cat([(rough[1:] - rough[0]) / STEP, SPREADS[-1] * drawn, given - drawn])
        is_floor = 1 - F.max_pool2d((masks[:1] >= 0).float(), 5, 1, 2)
        patches = F.avg_pool2d(changes * is_floor, CELL).flatten(1).double()
        prior = -torch.from_numpy(unknowns), torch.ones(len(unknowns))
        unknowns += robust_step(patches[:-1].T, patches[-1], *prior, PATCH_ERROR, OUTLIER).numpy()
    return usual * math.exp(SPREADS[0] * unknowns[0].clip(-3, 3))


def _shot(scene: Scene, usual: float, changes: np.ndarray) -> TraceInput:
    """The scene and its camera, scaled and turned together, under lamps that have moved."""
    log_scale, turn, *moves, _ = changes.tolist()
    scale = usual * math.exp(log_scale) / math.hypot(*scene.camera.position)
    boxes = scene.boxes * scale
    boxes[:, :3] = rotate_z(boxes[:, :3], torch.tensor(turn))
    boxes[:, 6] = scene.boxes[:, 6] + turn
    camera = replace(scene.camera, position=np.multiply(scale, scene.camera.position).tolist())
    lamps = np.array(LAMP_POSITIONS)
    lamps[:3] += np.reshape(moves, (3, 3))
    solids = gray_solids(scene.labels, boxes)
    return TraceInput(solids, camera.orbit(math.degrees(turn)), 0, lamps.tolist())
