// The unit vector of a yaw.
#pragma once

#include "common/geometry.h"

namespace dp {

// 1 - x / (n (n + 1)) (1 - x / ((n + 2) (n + 3)) (...)): Taylor's series in the squared angle, for
// the cosine from n = 1, and for the sine over the angle from n = 2.
template <int n>
DP_HD double taylor(double x) {
  if constexpr (n > 16) {
    return 1;
  } else {
    return 1 - x * (1. / (n * (n + 1))) * taylor<n + 2>(x);
  }
}

template <typename T>
DP_HD Vec3<T> heading(T yaw) {
#ifndef __CUDA_ARCH__
  // The C library branches on the angle, and would take most of an aligned IoU's time.
  if (fabs(yaw) < 1e6) {
    constexpr double kRounder = 0x1.8p52;  // adding it leaves no fraction
    const double turns = yaw * M_2_PI + kRounder - kRounder;
    // pi / 2 in three parts, of which the first two are short enough to multiply exactly.
    const double rest =
        yaw - turns * 0x1.921fb544p0 - turns * 0x1.0b4611a6p-34 - turns * 0x1.3198a2e037073p-69;
    const double c = taylor<1>(rest * rest), s = rest * taylor<2>(rest * rest);
    const double cycle[4] = {c, -s, -c, s};
    return {T(cycle[int64_t(turns) & 3]), T(cycle[(int64_t(turns) + 3) & 3]), 0};
  }
#endif
  return {cos(yaw), sin(yaw), 0};
}

}  // namespace dp
