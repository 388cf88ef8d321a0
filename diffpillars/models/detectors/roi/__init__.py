"""GUPNet, DEVIANT and DID-M3D: one network, with two kinds of convolution and two depth heads.

image → backbone → neck → centres and 2D boxes → a RoI each → offset, size, heading, depth → boxes

The `kitti-` presets depart from the releases in these ways:

- They also learn objects within 2 m, since other data may have no others.
- The heatmap's loss has no clamp, below which a peak would get no gradient.
- Crops are whole pixels, and targets use the geometry that decoding does, so that training and
  inference agree. The task weights change 140 or 150 times in a run of any length.
- A cell's true depth is the mean of its known pixels or LiDAR returns, if it has any.
- BCA is a residual branch of width 256 that starts at zero, so it can join trained weights. At
  DID-M3D's RoI width it would need over 100 million parameters. It sees no candidate below the
  score cut, and takes its tokens from the coarsest map. BAAM's supplement leaves those open.
- DEVIANT stores the middle of its smallest scale's kernel in place of the basis's coefficients. The
  kernels are the same, and plain weights load as they are. The published basis is not normalised,
  so it is more equivariant than a plain convolution on fine textures, but not on smooth images.

They do not learn objects beyond the hard difficulty, or centred outside the image. Imported weights
keep 50 boxes, and train every loss at full weight, as they have already learned each task.

The small presets stretch images. Their offset to the projected 3D centre starts from the predicted
2D centre, since a RoI shows where its box is but not its cell. Their BCA is in series, and their
DID-M3D learns visual depth per unit of focal length. The `overfit-` heatmaps start at 0.01, because
from 0.1 they never learn the few pedestrians.

GUPNet's depth is f·h₃/h₂ plus a learned bias, for a 3D height h₃ and a 2D height h₂. After a short
run h₂ is several percent off on a small object, and the bias head cannot see that error. So the
`clevr-` presets depart further:

- With `ground`, a RoI's coordinate map holds the ground's inverse depth in place of y. The camera's
  height and tilt change in every image, so y does not give a depth.
- With `ground_gap`, the bias head sees how far beyond f·h₃/h₂ the predicted box would stand on the
  ground. It can then cancel the error of h₂, and that of the camera's tilt. The depth loss then
  trains neither height, because the bias cancels a change in them and that gradient would mislead.
- The RoI heads have no BatchNorm, whose statistics in a small batch blur the depth.
"""

from diffpillars.models.detectors.roi.config import RoiConfig
from diffpillars.models.detectors.roi.model import RoiDetector
from diffpillars.models.detectors.roi.presets import PRESETS
from diffpillars.models.detectors.roi.release import IMPORTERS

__all__ = ["IMPORTERS", "PRESETS", "RoiConfig", "RoiDetector"]
