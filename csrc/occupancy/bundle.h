// Walks bundles of rays on one CPU thread, a vector of rays at a time.
//
// In each round, every ray that is left takes a few steps in registers without reading the grid.
// Its voxels are then looked up. A ray that has ended gives its place to the last one, so that the
// vectors stay full however much the rays differ in length.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::occupancy::DP_ISA_NAME {

constexpr int kSteps = 8;
constexpr int kTogether = 16;  // the rays of the widest vector loop

// Rays as a structure of arrays.
class Bundle {
 public:
  DP_INLINE Ray operator[](int i) const { return {x_[i], y_[i], z_[i], speed_[i]}; }

  DP_INLINE void set(int i, const Ray& ray) {
    x_.set(i, ray.x);
    y_.set(i, ray.y);
    z_.set(i, ray.z);
    speed_[i] = ray.speed;
  }

  // Stores the part of a ray that walking changes.
  DP_INLINE void set_faces(int i, const Ray& ray) {
    x_.face[i] = ray.x.face;
    y_.face[i] = ray.y.face;
    z_.face[i] = ray.z.face;
  }

 private:
  struct Axes {
    double sign[kBundle], origin[kBundle], pace[kBundle], face[kBundle];

    DP_INLINE Axis operator[](int i) const { return {sign[i], origin[i], pace[i], face[i]}; }

    DP_INLINE void set(int i, const Axis& axis) {
      sign[i] = axis.sign;
      origin[i] = axis.origin;
      pace[i] = axis.pace;
      face[i] = axis.face;
    }
  };

  alignas(64) Axes x_ = {}, y_ = {}, z_ = {};
  double speed_[kBundle] = {};
};

template <typename T>
class Caster {
 public:
  explicit Caster(const Problem<T>& problem) : problem_(problem) {}

  // Casts up to kBundle rays of one sample, from its ray `first` on.
  DP_INLINE void cast(int64_t sample, int64_t first) {
    const int64_t per_sample = problem_.fans * problem_.count;
    left_ = lesser<int64_t>(per_sample - first, kBundle);
    load(sample, first);
    enter(sample * per_sample + first);
    while (left_ > 0) {
      walk();
      finish(problem_.occupied_in(sample));
    }
  }

 private:
  DP_INLINE void load(int64_t sample, int64_t first) {
    double given[6][kBundle];
    int64_t fan = first / problem_.count;
    int64_t ray = first % problem_.count;
    const int count = left_;
    for (int i = 0; i < count; ++i) {
      const auto copy = [&](int row, Vec3<double> vector) {
        given[row][i] = vector.x;
        given[row + 1][i] = vector.y;
        given[row + 2][i] = vector.z;
      };
      copy(0, problem_.origins.at(sample, fan, ray));
      copy(3, problem_.directions.at(sample, fan, ray));
      if (++ray == problem_.count) {
        ray = 0;
        ++fan;
      }
    }
    const Grid grid = problem_.grid;
    DP_VECTORISE
    for (int i = 0; i < count; ++i) {
      const Ray loaded = Ray::of({given[0][i], given[1][i], given[2][i]},
                                 {given[3][i], given[4][i], given[5][i]}, grid);
      rays_.set(i, loaded);
      is_inside_[i] = loaded.is_inside(grid.shape);
    }
  }

  // Brings the rays that start outside to the grid, and removes those that miss it.
  DP_INLINE void enter(int64_t first_result) {
    for (int i = left_ - 1; i >= 0; --i) {
      results_[i] = first_result + i;
      if (is_inside_[i]) continue;
      Ray ray = rays_[i];
      if (ray.enter(problem_.grid.shape)) {
        rays_.set_faces(i, ray);
      } else {
        problem_.write_miss(results_[i]);
        remove(i);
      }
    }
  }

  // The last vector is filled up with rays that have been removed, whose voxels are never read.
  DP_INLINE void walk() {
    const Vec3<int> shape = problem_.grid.shape;
    const int count = (left_ + kTogether - 1) / kTogether * kTogether;
    DP_VECTORISE
    for (int i = 0; i < count; ++i) {
      Ray ray = rays_[i];
      ray.walk<kSteps>(shape, [&](int k, int index) { path_[k][i] = index; });
      rays_.set_faces(i, ray);
    }
  }

  DP_INLINE void finish(const uint8_t* occupied) {
    for (int i = left_ - 1; i >= 0; --i) {
      const int end = end_of_walk<kSteps>(occupied, [&](int k) { return path_[k][i]; });
      if (end < 0) continue;
      problem_.write_end(results_[i], rays_[i], end);
      remove(i);
    }
  }

  DP_INLINE void remove(int i) {
    --left_;
    rays_.set(i, rays_[left_]);
    results_[i] = results_[left_];
  }

  Bundle rays_;
  int path_[kSteps][kBundle];  // the voxels of the last walk
  int is_inside_[kBundle];
  int64_t results_[kBundle];  // each ray's place among the results
  const Problem<T> problem_;
  int left_ = 0;
};

// A task is one bundle.
template <typename T>
[[gnu::flatten]] void cast_bundles(const Problem<T>& problem, Tasks& tasks) {
  Caster<T> caster(problem);
  const int64_t per_sample = tasks.count / problem.batch;
  for (int64_t task; tasks.take(task);) caster.cast(task / per_sample, task % per_sample * kBundle);
}

}  // namespace dp::occupancy::DP_ISA_NAME
