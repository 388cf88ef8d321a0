// The IoU of freely rotated boxes on the CPU. Bounding spheres are tested several at a time, and
// each pair that passes is computed on its own.
#include "common/cpu.h"
#include "oriented/binding.h"

namespace dp::oriented {
namespace {

constexpr int kSpheres = 32;

struct alignas(64) SphereBlock {
  double x[kSpheres], y[kSpheres], z[kSpheres], radius[kSpheres];

  // Returns a mask whose bit i says whether sphere i intersects that of `box`.
  uint32_t near(const OrientedBox& box) const {
    const V center = box.center;
    const double own = box.radius;
    uint64_t mask = 0;
    DP_VECTORISE
    for (int64_t i = 0; i < kSpheres; ++i) {
      mask |= uint64_t(is_near(center - V{x[i], y[i], z[i]}, own + radius[i])) << i;
    }
    return mask;
  }
};

struct CpuKernels : Cpu {
  using Cpu::Cpu;

  template <typename Item>
  void aligned(int64_t count, const Item& item) const {
    each(count, 64, item);
  }

  // Calls row_item(row, each_near) for each box of `a`. Calling each_near(visit) there calls
  // visit(column, box) for each box of the sample's `b` that is near it.
  template <typename RowItem>
  void each_box(const Pairwise p, const RowItem& row_item) const {
    const int64_t blocks = ceil_div(p.m, kSpheres), rows = p.batch * p.n;
    std::vector<SphereBlock> spheres(p.batch * blocks);
    each(p.batch * blocks, 64, [p, blocks, all = spheres.data()](int64_t k) {
      for (int64_t i = 0, j = k % blocks * kSpheres; i < kSpheres; ++i, ++j) {
        const OrientedBox& box = p.b[k / blocks * p.m + lesser(j, p.m - 1)];
        all[k].x[i] = box.center.x, all[k].y[i] = box.center.y, all[k].z[i] = box.center.z;
        all[k].radius[i] = j < p.m ? box.radius : NAN;
      }
    });
    const int64_t per_task = ceil_div(2048, greater<int64_t>(p.m, 16));
    share(ceil_div(rows, per_task), [&](Tasks& tasks) {
      for (int64_t task; tasks.take(task);) {
        for (int64_t row = task * per_task; row < lesser((task + 1) * per_task, rows); ++row) {
          const int64_t sample = row / p.n;
          row_item(row, [&](const auto& visit) {
            for (int64_t k = 0; k < blocks; ++k) {
              uint32_t near = spheres[sample * blocks + k].near(p.a[row]);
              for (; near; near &= near - 1) {
                const int64_t column = k * kSpheres + __builtin_ctz(near);
                visit(column, p.b[sample * p.m + column]);
              }
            }
          });
        }
      }
    });
  }

  template <typename T>
  void pairwise(const Pairwise p, T* result) const {
    prefer_huge_pages(result, p.batch * p.n * p.m * sizeof(T));
    each_box(p, [=](int64_t row, const auto& each_near) {
      T* const ious = result + row * p.m;
      std::fill_n(ious, p.m, T(0));
      each_near([&](int64_t j, const OrientedBox& b) { ious[j] = T(overlap(p.a[row], b).iou); });
    });
  }

  template <typename T>
  void pairwise_backward(const Pairwise p, Upstream<T> grad, T* grad_a) const {
    each_box(p, [=](int64_t row, const auto& each_near) {
      const int64_t sample = row / p.n, i = row % p.n;
      Gradient sum = {};
      each_near([&](int64_t j, const OrientedBox& b) {
        add_gradient(p.a[row], b, grad(sample, i, j), sum);
      });
      sum.store(p.a[row], grad_a + row * kWidth);
    });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def("oriented_iou(Tensor a, Tensor b, bool aligned) -> Tensor");
  m.def("oriented_iou_backward(Tensor grad, Tensor a, Tensor b, bool aligned) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) { register_oriented<CpuKernels>(m); }

}  // namespace dp::oriented
