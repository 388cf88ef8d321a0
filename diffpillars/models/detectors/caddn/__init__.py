"""CaDDN (Reading et al., CVPR 2021).

image → features and depth distributions → `frustum_to_bev` → BEV backbone → anchors → NMS → boxes

`kitti-caddn` departs from the release in these ways:

- It takes P2[2, 3] off each depth as 3 mm, where KITTI's frames have 3 to 5, because a batch shares
  one set of depth bins.
- A size is at most e⁵ times its anchor's, or as much less, so that it stays finite.
- A cell's true depth is the mean of its known pixels or LiDAR returns, and a cell with none has no
  loss. The release needs completed maps, which `depth_2/` may still supply.
- The backbone starts from ImageNet, whose weights timm has. In a batch of one, its pooled BatchNorm
  uses the running statistics, since one value has no spread.
- In result files, alpha is seen from the camera and not from the LiDAR, and the 2D boxes use all of
  P2, as KITTI defines them.

The small presets stretch images, and keep the grid in the world, with anchors at its cells'
centres. `train` warns of labels that lie outside the grid, or between the anchors.

Imported weights keep 500 of 4,096 boxes. With `sampling="aligned"`, a pixel value of 0 also stays 0
after normalising, as in today's OpenPCDet. The default is the code of commit aaf9cbe, of May 2021.
"""

from diffpillars.models.detectors.caddn.config import CaDDNConfig
from diffpillars.models.detectors.caddn.model import CaDDN
from diffpillars.models.detectors.caddn.presets import PRESETS
from diffpillars.models.detectors.caddn.release import IMPORTERS

__all__ = ["IMPORTERS", "PRESETS", "CaDDN", "CaDDNConfig"]
