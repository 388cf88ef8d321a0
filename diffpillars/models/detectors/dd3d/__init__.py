"""DD3D (Park et al., 2021): FCOS with a third tower, which predicts a 3D box at every location.

image → backbone → FPN → class, 2D box and 3D box towers → 2D NMS → boxes

`kitti-dd3d` has the layers, targets, losses and schedule of the release's DLA-34 model, except:

- It starts from ImageNet's weights, so it trains every BatchNorm, and its class scores start at
  0.01. The release freezes most of them for its weights, which were pretrained on depth.
- Images are stretched to 1280 × 384, and crops enlarge them by 0.71 to 1.67, where the release
  resizes them by 0.75 to 1.5. Every batch then has one shape, as a CUDA graph needs.
- The five 3D outputs are one layer, which is faster, so the depth has a bias too. A box keeps only
  the yaw of its rotation.
- The repeats of images with rare classes are rounded once for a run, so that a batch follows from
  the seed and the step alone.
- The output layers start with small weights, and the 2D boxes with a size, since a side of 0 gets
  no gradient through ReLU.
- In result files, alpha is measured from the ray through the 2D box's centre.
- The corner loss takes the nearest of the poses in which a symmetric object looks the same.

It does not learn an object whose 2D box holds no location that a smaller box does not claim. The
small presets have two stages of ResNet-18, three levels, and towers of two layers.
"""

from diffpillars.models.detectors.dd3d.config import DD3DConfig
from diffpillars.models.detectors.dd3d.model import DD3D
from diffpillars.models.detectors.dd3d.presets import PRESETS

__all__ = ["DD3D", "PRESETS", "DD3DConfig"]
