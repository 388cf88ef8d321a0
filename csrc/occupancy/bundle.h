// Walks bundles of rays on one CPU thread, a vector of rays at a time.
//
// In each round, every ray that is left takes a few steps in registers without reading the grid.
// Its voxels are then looked up. A ray that has ended gives its place to the last one, so that the
// vectors stay full however much the rays differ in length.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.
#include "occupancy/ray.h"
#include "simd/vector.h"

namespace dp::occupancy::DP_ISA_NAME {

using Doubles = simd::DP_ISA_NAME::Vec<double>;
constexpr int kLanes = simd::DP_ISA_NAME::kLanes<double>;
using Indices = simd::DP_ISA_NAME::VectorType<int, kLanes>::type;
// The vectors that step in turns, since each step must wait for the comparisons of the one before.
constexpr int kTogether = 3;
static_assert(kBundle % (kTogether * kLanes) == 0);

// A number for each ray of a bundle. It is read and written for one ray, or for a vector of them.
template <typename T>
struct alignas(64) Column {
  T values[kBundle] = {};

  template <typename V = T>
  DP_INLINE V get(int i) const {
    V v;
    memcpy(&v, values + i, sizeof(V));
    return v;
  }

  template <typename V>
  DP_INLINE void set(int i, V v) {
    memcpy(values + i, &v, sizeof(V));
  }
};

struct AxisColumns {
  Column<double> sign, origin, pace, face;

  template <typename V>
  DP_INLINE Axis<V> get(int i) const {
    return {sign.get<V>(i), origin.get<V>(i), pace.get<V>(i), face.get<V>(i)};
  }

  template <typename V>
  DP_INLINE void set(int i, const Axis<V>& axis) {
    sign.set(i, axis.sign);
    origin.set(i, axis.origin);
    pace.set(i, axis.pace);
    face.set(i, axis.face);
  }
};

struct RayColumns {
  AxisColumns x, y, z;
  Column<double> speed;

  template <typename V>
  DP_INLINE Ray<V> get(int i) const {
    return {x.get<V>(i), y.get<V>(i), z.get<V>(i), speed.get<V>(i)};
  }

  template <typename V>
  DP_INLINE void set(int i, const Ray<V>& ray) {
    x.set(i, ray.x);
    y.set(i, ray.y);
    z.set(i, ray.z);
    speed.set(i, ray.speed);
  }

  // Stores the part of a ray that walking changes.
  template <typename V>
  DP_INLINE void set_faces(int i, const Ray<V>& ray) {
    x.face.set(i, ray.x.face);
    y.face.set(i, ray.y.face);
    z.face.set(i, ray.z.face);
  }
};

struct VectorColumns {
  Column<double> x, y, z;

  DP_INLINE Vec3<Doubles> get(int i) const {
    return {x.get<Doubles>(i), y.get<Doubles>(i), z.get<Doubles>(i)};
  }

  DP_INLINE void set(int i, Vec3<double> vector) {
    x.set(i, vector.x);
    y.set(i, vector.y);
    z.set(i, vector.z);
  }
};

// The last vectors are filled up with rays of no meaning, whose voxels are never read.
template <typename T>
class Bundle {
 public:
  explicit Bundle(const Problem<T>& problem) : problem_(problem) {}

  // Casts up to kBundle rays of one sample, from its ray `first` on.
  DP_INLINE void cast(int64_t sample, int64_t first) {
    const int64_t per_sample = problem_.fans * problem_.count;
    const int count = lesser<int64_t>(per_sample - first, kBundle);
    load(sample, first, count);
    int left = enter(count);
    while (left > 0) {
      walk(left);
      left = finish(problem_.occupied_in(sample), left);
    }
    write(sample * per_sample + first, count);
  }

 private:
  DP_INLINE void load(int64_t sample, int64_t first, int count) {
    int64_t fan = first / problem_.count;
    int64_t ray = first % problem_.count;
    for (int i = 0; i < count; ++i) {
      origins_.set(i, problem_.origins.at(sample, fan, ray));
      directions_.set(i, problem_.directions.at(sample, fan, ray));
      if (++ray == problem_.count) {
        ray = 0;
        ++fan;
      }
    }
    for (int i = 0; i < count; i += kLanes) {
      const auto rays = Ray<Doubles>::of(origins_.get(i), directions_.get(i), problem_.grid);
      given_.set(i, rays);
      rays_.set(i, rays);
      is_inside_.set(i, rays.is_inside(problem_.grid.shape));
    }
  }

  // Brings the rays that start outside to the grid, and removes those that miss it. This and
  // `finish` return the number of rays that are left.
  DP_INLINE int enter(int left) {
    for (int i = left - 1; i >= 0; --i) {
      numbers_[i] = i;
      if (is_inside_.get(i)) continue;
      Ray<double> ray = rays_.get<double>(i);
      if (ray.enter(problem_.grid.shape)) {
        rays_.set_faces(i, ray);
      } else {
        ends_.values[i] = -1;
        move(--left, i);
      }
    }
    return left;
  }

  DP_INLINE void walk(int left) {
    const Vec3<int> shape = problem_.grid.shape;
    for (int first = 0; first < left; first += kTogether * kLanes) {
      Walker<Doubles> walkers[kTogether];
      const auto each = [&](const auto& visit) {
        DP_UNROLL
        for (int v = 0; v < kTogether; ++v) visit(walkers[v], first + v * kLanes);
      };
      each(
          [&](auto& walker, int i) { walker = Walker<Doubles>::of(rays_.get<Doubles>(i), shape); });
      for (int k = 0; k < kSteps; ++k) {
        each([&](auto& walker, int i) {
          path_[k].set(i, __builtin_convertvector(walker.index, Indices));
          walker.step();
        });
      }
      each([&](auto& walker, int i) { rays_.set_faces(i, walker.ray); });
    }
  }

  // The rays that have ended are listed first, since a branch on each would be hard to predict.
  DP_INLINE int finish(const uint8_t* occupied, int left) {
    int ended[kBundle];
    int count = 0;
    for (int i = 0; i < left; ++i) {
      ended[count] = i;
      count += has_ended(occupied, [&](int k) { return path_[k].get(i); });
    }
    while (count > 0) {
      const int i = ended[--count];
      ends_.values[numbers_[i]] = end_of_walk(occupied, [&](int k) { return path_[k].get(i); });
      move(--left, i);
    }
    return left;
  }

  DP_INLINE void move(int from, int to) {
    rays_.set(to, rays_.get<double>(from));
    numbers_[to] = numbers_[from];
  }

  DP_INLINE void write(int64_t first_result, int count) {
    for (int i = 0; i < count; i += kLanes) {
      const Doubles ends = __builtin_convertvector(ends_.get<Indices>(i), Doubles);
      const auto [distance, voxel] = given_.get<Doubles>(i).hit_at(ends, problem_.grid.shape);
      for (int j = 0; j < lesser(count - i, kLanes); ++j) {
        problem_.write(first_result + i + j, distance[j], {voxel.x[j], voxel.y[j], voxel.z[j]});
      }
    }
  }

  VectorColumns origins_, directions_;
  // These are in the order of the results.
  RayColumns given_;
  Column<int64_t> is_inside_;
  Column<int> ends_;
  // These are of the rays that are left.
  RayColumns rays_;
  Column<int> path_[kSteps];  // the voxels of the last walk
  int numbers_[kBundle];      // each one's place among the given rays
  const Problem<T> problem_;
};

// A task is one bundle.
template <typename T>
[[gnu::flatten]] void cast_bundles(const Problem<T>& problem, Tasks& tasks) {
  Bundle<T> bundle(problem);
  const int64_t per_sample = tasks.count / problem.batch;
  for (int64_t task; tasks.take(task);) bundle.cast(task / per_sample, task % per_sample * kBundle);
}

}  // namespace dp::occupancy::DP_ISA_NAME
