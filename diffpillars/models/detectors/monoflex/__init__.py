"""MonoFlex (Zhang et al., 2021): CenterNet with truncated objects on the border, and four depths.

image → backbone → deformable neck → heatmap with edge fusion → heads at its peaks → boxes

`kitti-monoflex` has the release's layers, padding and decoding, except:

- Its biases learn at the rate of its weights, and not at twice that.
- Truncation is the share of the projected 3D box that is outside the image. It then holds after a
  crop, and for data without that column.
- Depth is along the colour camera's axis, with all of P2, which moves a box by 3 to 5 mm.
- A vertical line of height h, whose ends are in the rows b and t, gives the depth
  h·(P₃₃·(b + t)/2 − P₂₃) / (b − t). That holds for a tilted camera, and for a level one it is the
  paper's f·h / (b − t).
- The output layers start with small weights, the 2D boxes with a size, and the depth at 25 m.
- In result files, alpha is measured from the ray through the 2D box's centre.
- The corner and keypoint losses take the nearest of a symmetric object's equal poses.

It does not learn an object that is centred behind the camera, or nine tenths cut off with a side of
at most 20 of KITTI's pixels. The small presets have two stages of ResNet-18, and score by exp(−σ).
On CLEVR the keypoints' depths are far worse than the regressed one, so `clevr-monoflex` takes the
surest of the four and not their weighted mean.
"""

from diffpillars.models.detectors.monoflex.config import MonoFlexConfig
from diffpillars.models.detectors.monoflex.model import MonoFlex
from diffpillars.models.detectors.monoflex.presets import PRESETS
from diffpillars.models.detectors.monoflex.release import IMPORTERS

__all__ = ["IMPORTERS", "PRESETS", "MonoFlex", "MonoFlexConfig"]
