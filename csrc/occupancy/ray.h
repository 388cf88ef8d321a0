// A ray's walk through a voxel grid, in float64, for the CPU and the GPU.
//
// The ray passes the voxels in the order of the times at which it crosses their faces. Each time is
// computed from its face alone, and not by adding up steps. So a ray from far away jumps to the
// grid without changing its path. No product feeds a sum, so a fused multiply-add cannot change it.
#pragma once

#include "common/geometry.h"

namespace dp::occupancy {

struct Grid {
  Vec3<double> lower, cell;
  Vec3<int> shape;
};

// A ray along one axis, in voxels. If it runs backwards the axis is mirrored, so that its faces are
// numbered from -count to 0 and it always meets them in ascending order.
struct Axis {
  double sign;    // -1 if the axis is mirrored, and otherwise 1
  double origin;  // mirrored too
  double pace;    // the time that it takes to cross a voxel, which may be infinite
  double face;    // the next one that it crosses

  static DP_HD Axis of(double origin, double signed_pace) {
    const bool is_backwards = (signed_pace < 0) & (signed_pace > -HUGE_VAL);
    const double sign = is_backwards ? -1 : 1;
    Axis axis{sign, sign * origin, fabs(signed_pace), 0};
    axis.face = axis.face_after(floor(origin));
    return axis;
  }

  DP_HD double face_after(double voxel) const { return sign > 0 ? voxel + 1 : -voxel; }
  DP_HD double voxel() const { return sign > 0 ? face - 1 : -face; }
  DP_HD double time_at(double any_face) const { return (any_face - origin) * pace; }

  // The faces through which it enters and leaves a grid of `count` voxels.
  DP_HD double first_face(double count) const { return sign > 0 ? 0 : -count; }
  DP_HD double last_face(double count) const { return sign > 0 ? count : 0; }

  DP_HD bool is_inside(double count) const {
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

// It holds only doubles, so that a loop over many rays is vectorised without conversions.
struct Ray {
  Axis x, y, z;
  double speed;  // distance per time, or NaN for a ray that has no direction or is not finite

  static DP_HD Ray of(Vec3<double> origin, Vec3<double> direction, const Grid& grid) {
    const Vec3<double> offset = origin - grid.lower;
    const Vec3<double> at{offset.x / grid.cell.x, offset.y / grid.cell.y, offset.z / grid.cell.z};
    const double largest =
        Vec3<double>{fabs(direction.x), fabs(direction.y), fabs(direction.z)}.largest();
    const Vec3<double> velocity{direction.x / largest, direction.y / largest,
                                direction.z / largest};
    const bool is_placed = is_finite(at.x) & is_finite(at.y) & is_finite(at.z);
    const double speed = velocity.length();
    return {Axis::of(at.x, grid.cell.x / velocity.x), Axis::of(at.y, grid.cell.y / velocity.y),
            Axis::of(at.z, grid.cell.z / velocity.z), is_placed ? speed : NAN};
  }

  DP_HD bool is_inside(Vec3<int> shape) const {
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

  // The index of its voxel in a contiguous [Z, Y, X] grid.
  DP_HD double index(Vec3<int> shape) const {
    return (z.voxel() * shape.y + y.voxel()) * shape.x + x.voxel();
  }

  // Calls record(k, index) for its own voxel and the next kSteps - 1, and moves on to the one after
  // them. It never leaves the grid: it stays in the last voxel, whose index then repeats.
  template <int kSteps, typename Record>
  DP_HD void walk(Vec3<int> shape, const Record& record) {
    const Vec3<double> last{x.last_face(shape.x), y.last_face(shape.y), z.last_face(shape.z)};
    const Vec3<double> stride{x.sign, y.sign * shape.x, z.sign * shape.x * shape.y};
    double at = index(shape);
    DP_UNROLL
    for (int k = 0; k < kSteps; ++k) {
      record(k, int(at));
      const Vec3<double> time{x.time_at(x.face), y.time_at(y.face), z.time_at(z.face)};
      const bool moves_x = (time.x < lesser(time.y, time.z)) & (x.face < last.x);
      const bool moves_y = (time.y <= time.x) & (time.y < time.z) & (y.face < last.y);
      const bool moves_z = (time.z <= lesser(time.x, time.y)) & (z.face < last.z);
      x.face += moves_x ? 1. : 0.;
      y.face += moves_y ? 1. : 0.;
      z.face += moves_z ? 1. : 0.;
      at += moves_x ? stride.x : moves_y ? stride.y : moves_z ? stride.z : 0.;
    }
  }

  // The distance from its origin at which it leaves a voxel on its path.
  DP_HD double exit_distance(Vec3<int> voxel) const {
    const double across =
        lesser(x.time_at(x.face_after(voxel.x)), y.time_at(y.face_after(voxel.y)));
    return lesser(across, z.time_at(z.face_after(voxel.z))) * speed;
  }
};

// Returns the index of the voxel in which a ray ends, among the kSteps of one walk, or -1 if it
// goes on. The voxels are all read before any is tested, so that the loads overlap.
template <int kSteps, typename IndexAt>
DP_HD int end_of_walk(const uint8_t* occupied, const IndexAt& index_at) {
  const int last = index_at(kSteps - 1);
  uint8_t any = 0;
  DP_UNROLL
  for (int k = 0; k < kSteps; ++k) any |= occupied[index_at(k)];
  if (!any) return last == index_at(kSteps - 2) ? last : -1;
  int end = last;
  DP_UNROLL
  for (int k = kSteps - 2; k >= 0; --k) {
    const int index = index_at(k);
    end = occupied[index] ? index : end;
  }
  return end;
}

}  // namespace dp::occupancy
