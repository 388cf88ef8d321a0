// Vectors, rays and scalar helpers that compile for both the host and the device.
#pragma once

#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#define DP_HD __host__ __device__ inline
#else
#define DP_HD inline
#endif

// Put these before a loop. DP_UNROLL unrolls it, so that its arrays are indexed by constants and
// stay in registers. DP_VECTORISE promises that its iterations are independent, and stops it from
// being unrolled, which would prevent vectorisation.
#if defined(__CUDA_ARCH__) && defined(__CUDACC__)
#define DP_UNROLL _Pragma("unroll")
#define DP_VECTORISE
#elif defined(__CUDACC__)
#define DP_UNROLL
#define DP_VECTORISE
#else
#define DP_UNROLL _Pragma("GCC unroll 16")
#define DP_VECTORISE _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif

namespace dp {

template <typename T>
DP_HD T lesser(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
DP_HD T greater(T a, T b) {
  return a > b ? a : b;
}

template <typename T>
DP_HD T clamp(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

DP_HD int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The position of the lowest set bit. There must be one.
DP_HD int lowest_bit(uint64_t mask) {
#if defined(__CUDA_ARCH__) && defined(__CUDACC__)
  return __ffsll(mask) - 1;
#else
  return __builtin_ctzll(mask);
#endif
}

// Do not test for NaN with `fabs(x) >= 0`: the assembler of CUDA 13.0 takes that to be always true.
DP_HD bool is_nan(float x) { return x != x; }

DP_HD bool is_finite(double x) { return fabs(x) < HUGE_VAL; }

template <typename T>
struct Vec3 {
  T x, y, z;

  DP_HD Vec3 operator+(Vec3 o) const { return {x + o.x, y + o.y, z + o.z}; }
  DP_HD Vec3 operator-(Vec3 o) const { return {x - o.x, y - o.y, z - o.z}; }
  DP_HD Vec3 operator*(Vec3 o) const { return {x * o.x, y * o.y, z * o.z}; }
  DP_HD Vec3 operator*(T s) const { return {x * s, y * s, z * s}; }
  DP_HD Vec3 operator-() const { return {-x, -y, -z}; }
  DP_HD T dot(Vec3 o) const { return x * o.x + y * o.y + z * o.z; }
  DP_HD Vec3 cross(Vec3 o) const {
    return {y * o.z - z * o.y, z * o.x - x * o.z, x * o.y - y * o.x};
  }
  DP_HD T length() const { return sqrt(dot(*this)); }
  DP_HD Vec3 unit() const { return *this * (T(1) / length()); }
  DP_HD T largest() const { return greater(x, greater(y, z)); }
  // Returns the vector rotated counter-clockwise about z by the angle with this cosine and sine.
  DP_HD Vec3 rotated(T c, T s) const { return {c * x - s * y, s * x + c * y, z}; }
};

// A box [x, y, z, dx, dy, dz, yaw], with its sines computed once.
template <typename T>
struct Box {
  Vec3<T> center, half;
  T c, s;
  bool has_volume;  // false if a value is not finite, or a side is not positive

  template <typename Stored>
  static DP_HD Box load(const Stored* p) {
    Box box;
    box.center = {T(p[0]), T(p[1]), T(p[2])};
    box.half = Vec3<T>{T(p[3]), T(p[4]), T(p[5])} * T(0.5);
    box.c = cos(T(p[6]));
    box.s = sin(T(p[6]));
    box.has_volume = p[3] > 0 && p[4] > 0 && p[5] > 0;
    for (int k = 0; k < 7; ++k) box.has_volume &= is_finite(p[k]);
    return box;
  }

  DP_HD Vec3<T> local_direction(Vec3<T> v) const { return v.rotated(c, -s); }
  DP_HD Vec3<T> local_point(Vec3<T> p) const { return local_direction(p - center); }
};

// The inverse of a 3 x 4 projection: eye + w * direction(u, v) projects to (u w, v w, w).
template <typename T>
struct Pinhole {
  Vec3<T> eye, per_u, per_v, per_w;

  static DP_HD Pinhole load(const double* p) {
    const Vec3<double> u{p[0], p[1], p[2]}, v{p[4], p[5], p[6]}, w{p[8], p[9], p[10]};
    const double scale = 1 / u.dot(v.cross(w));
    const auto a = v.cross(w) * scale, b = w.cross(u) * scale, c = u.cross(v) * scale;
    return {cast(-(a * p[3] + b * p[7] + c * p[11])), cast(a), cast(b), cast(c)};
  }

  static DP_HD Vec3<T> cast(Vec3<double> v) { return {T(v.x), T(v.y), T(v.z)}; }
  DP_HD Vec3<T> direction(T u, T v) const { return per_u * u + per_v * v + per_w; }
};

// Work item: unpacks record `i`, of `width` numbers, through `Out::load`.
template <typename In, typename Out>
struct Unpack {
  const In* in;
  int64_t width;
  Out* out;

  DP_HD void operator()(int64_t i) const { out[i] = Out::load(in + i * width); }
};

}  // namespace dp
