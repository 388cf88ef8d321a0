// How depth bins are spaced. dp_kernels/structures.py numbers the spacings in the same way.
#pragma once

#include <math.h>

namespace dp::lift {

enum Spacing { kLid, kUniform, kSid };
constexpr int kUnaligned = 4;  // is added to a `Spacing` for bins without `align_corners`

// The factor in the spacing's formula for the bin at depth w:
//
//   kLid      sqrt(1/4 + (w - near) * scale) - 1/2
//   kUniform  (w - near) * scale
//   kSid      log((1 + w) / (1 + near)) * scale
inline double bin_scale(Spacing spacing, double bins, double near, double far) {
  if (spacing == kSid) return bins / log((1 + far) / (1 + near));
  if (spacing == kLid) return bins * (bins + 1) / (far - near);
  return bins / (far - near);
}

}  // namespace dp::lift
