// A ray's walk through a voxel grid, in float64, for the CPU and the GPU. The type V is a double,
// or on the CPU a vector that holds one for each of several rays.
//
// The ray passes the voxels in the order of the times at which it crosses their faces. Each time is
// computed from its face alone, and not by adding up steps. So a ray from far away jumps to the
// grid without changing its path, and a fused multiply-add cannot change that path either.
//
// This header is compiled once for each instruction set, and once for the GPU: see
// simd/for_each_isa.h.

namespace dp::occupancy::DP_ISA_NAME {

template <typename V, typename Function>
DP_HD V in_each_lane(V v, const Function& function) {
  if constexpr (std::is_same_v<V, double>) {
    return function(v);
  } else {
    V result = {};
    for (size_t i = 0; i < sizeof(V) / sizeof(double); ++i) result[i] = function(v[i]);
    return result;
  }
}

template <typename V>
DP_HD V rounded_down(V v) {
  return in_each_lane(v, [](double x) { return floor(x); });
}

template <typename V>
DP_HD V magnitude(V v) {
  return v < 0 ? -v : v;
}

template <typename V>
DP_HD V smaller(V a, V b) {
  return a < b ? a : b;
}

// A ray along one axis, in voxels. If it runs backwards the axis is mirrored, so that its faces are
// numbered from -count to 0 and it always meets them in ascending order.
template <typename V>
struct Axis {
  V sign;    // -1 if the axis is mirrored, and otherwise 1
  V origin;  // mirrored too
  V pace;    // the time that it takes to cross a voxel, which may be infinite
  V face;    // the next one that it crosses

  static DP_HD Axis of(V position, V velocity, double lower, double cell) {
    const V origin = (position - lower) / cell;
    const V signed_pace = cell / velocity;
    const V one = V{} + 1;
    const V sign = (signed_pace < 0) & (signed_pace > -HUGE_VAL) ? -one : one;
    Axis axis{sign, sign * origin, magnitude(signed_pace), V{}};
    axis.face = axis.face_after(rounded_down(origin));
    return axis;
  }

  DP_HD V face_after(V voxel) const { return sign * voxel + (0.5 + 0.5 * sign); }
  DP_HD V voxel() const { return sign > 0 ? face - 1 : -face; }
  DP_HD V time_at(V any_face) const { return (any_face - origin) * pace; }

  // The faces through which it enters and leaves a grid of `count` voxels.
  DP_HD V first_face(double count) const { return last_face(count) - count; }
  DP_HD V last_face(double count) const { return sign > 0 ? V{} + count : V{}; }

  DP_HD auto is_inside(double count) const {
    return (face > first_face(count)) & (face <= last_face(count));
  }

  // The time at which it enters the grid, or -1 if it is past the first face already.
  DP_HD double entry_time(double count) const {
    return face <= first_face(count) ? time_at(first_face(count)) : -1;
  }

  // Its next face once it has crossed those before `time`, and if `wins_ties` those at that time.
  DP_HD double face_at(double time, bool wins_ties, double count) const {
    double next = greater(face, first_face(count));
    double end = last_face(count) + 1;
    while (next < end) {
      const double middle = floor((next + end) / 2);
      if (wins_ties ? time_at(middle) <= time : time_at(middle) < time) {
        next = middle + 1;
      } else {
        end = middle;
      }
    }
    return next;
  }
};

template <typename V>
struct Hit {
  V distance;
  Vec3<V> voxel;
};

template <typename V>
struct Ray {
  Axis<V> x, y, z;
  V speed;  // distance per time, or NaN for a ray that has no direction or is not finite

  static DP_HD Ray of(const Vec3<V>& origin, const Vec3<V>& direction, const Grid& grid) {
    const V across = smaller(-magnitude(direction.x), -magnitude(direction.y));
    const V largest = -smaller(across, -magnitude(direction.z));
    const Vec3<V> velocity{direction.x / largest, direction.y / largest, direction.z / largest};
    const auto x = Axis<V>::of(origin.x, velocity.x, grid.lower.x, grid.cell.x);
    const auto y = Axis<V>::of(origin.y, velocity.y, grid.lower.y, grid.cell.y);
    const auto z = Axis<V>::of(origin.z, velocity.z, grid.lower.z, grid.cell.z);
    const V square = velocity.x * velocity.x + velocity.y * velocity.y + velocity.z * velocity.z;
    const V zero_if_finite = 0 * x.origin + 0 * y.origin + 0 * z.origin;
    return {x, y, z, in_each_lane(square, [](double s) { return sqrt(s); }) + zero_if_finite};
  }

  DP_HD auto is_inside(Vec3<int> shape) const {
    return x.is_inside(shape.x) & y.is_inside(shape.y) & z.is_inside(shape.z) & (speed > 0);
  }

  // Moves a ray that is outside the grid to its first voxel, and returns whether there is one.
  DP_HD bool enter(Vec3<int> shape) {
    const Vec3<double> entry{x.entry_time(shape.x), y.entry_time(shape.y), z.entry_time(shape.z)};
    const double time = entry.largest();
    if (!(speed > 0 && time >= 0 && is_finite(time))) return false;
    // At a tie z crosses first and x last, and the ray is inside once the last has crossed.
    const bool enters_by_x = entry.x == time;
    const bool enters_by_y = entry.y == time && !enters_by_x;
    const bool enters_by_z = !enters_by_x && !enters_by_y;
    x.face = enters_by_x ? x.first_face(shape.x) + 1 : x.face_at(time, false, shape.x);
    y.face = enters_by_y ? y.first_face(shape.y) + 1 : y.face_at(time, enters_by_x, shape.y);
    z.face = enters_by_z ? z.first_face(shape.z) + 1 : z.face_at(time, true, shape.z);
    return is_inside(shape);
  }

  // The results of a ray that ends in the voxel that has this index, or of a miss if that is -1.
  DP_HD Hit<V> hit_at(V index, Vec3<int> shape) const {
    const V inside = index < 0 ? V{} : index;
    const V row = rounded_down(inside / double(shape.x));
    const V level = rounded_down(row / double(shape.y));
    const Vec3<V> voxel{inside - row * double(shape.x), row - level * double(shape.y), level};
    const V across = smaller(x.time_at(x.face_after(voxel.x)), y.time_at(y.face_after(voxel.y)));
    const V distance = smaller(across, z.time_at(z.face_after(voxel.z))) * speed;
    return {index < 0 ? V{} - 1 : distance, voxel};
  }
};

// A ray on its way. It never leaves the grid: it stays in the last voxel, whose index then repeats.
template <typename V>
struct Walker {
  Ray<V> ray;
  Vec3<V> last, stride;
  V index;  // of its voxel, in a contiguous [Z, Y, X] grid

  static DP_HD Walker of(const Ray<V>& ray, Vec3<int> shape) {
    const double row = shape.x;
    const double level = row * shape.y;
    return {ray,
            {ray.x.last_face(shape.x), ray.y.last_face(shape.y), ray.z.last_face(shape.z)},
            {ray.x.sign, ray.y.sign * row, ray.z.sign * level},
            ray.x.voxel() + ray.y.voxel() * row + ray.z.voxel() * level};
  }

  DP_HD void step() {
    const V x = ray.x.time_at(ray.x.face);
    const V y = ray.y.time_at(ray.y.face);
    const V z = ray.z.time_at(ray.z.face);
    const auto moves_x = (x < smaller(y, z)) & (ray.x.face < last.x);
    const auto moves_y = (y <= x) & (y < z) & (ray.y.face < last.y);
    const auto moves_z = (z <= smaller(x, y)) & (ray.z.face < last.z);
    ray.x.face = moves_x ? ray.x.face + 1 : ray.x.face;
    ray.y.face = moves_y ? ray.y.face + 1 : ray.y.face;
    ray.z.face = moves_z ? ray.z.face + 1 : ray.z.face;
    index = moves_x ? index + stride.x : index;
    index = moves_y ? index + stride.y : index;
    index = moves_z ? index + stride.z : index;
  }
};

// Whether a ray ends in one of its last kSteps voxels. It reads them all, so that the loads
// overlap.
template <typename IndexAt>
DP_HD bool has_ended(const uint8_t* occupied, const IndexAt& index_at) {
  uint8_t any = index_at(kSteps - 1) == index_at(kSteps - 2);
  DP_UNROLL
  for (int k = 0; k < kSteps; ++k) any |= occupied[index_at(k)];
  return any;
}

// The index of the voxel in which such a ray ends.
template <typename IndexAt>
DP_HD int end_of_walk(const uint8_t* occupied, const IndexAt& index_at) {
  unsigned stops = 1;
  DP_UNROLL
  for (int k = kSteps - 2; k >= 0; --k) stops = 2 * stops + (occupied[index_at(k)] != 0);
  return index_at(lowest_bit(stops));
}

}  // namespace dp::occupancy::DP_ISA_NAME
