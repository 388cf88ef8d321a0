#include "boxes/binding.h"
#include "common/cpu.h"

namespace dp::boxes {

void sweep_cpu(const Cpu& cpu, int64_t batch, const Suppression& job) {
  cpu.each(batch, 1, [job](int64_t b) { job.sweep(b, 0, 1, [] {}); });
}

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def("box_iou(Tensor a, Tensor b, bool aligned, bool in_3d) -> Tensor");
  m.def("box_iou_backward(Tensor grad, Tensor a, Tensor b, bool aligned, bool in_3d) -> Tensor");
  m.def(
      "batched_nms_3d(Tensor boxes, Tensor order, Tensor? labels, float threshold, "
      "SymInt max_keep) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  constexpr auto nms = &batched_nms_3d<Cpu, sweep_cpu>;
  m.impl("box_iou", TORCH_BOX(&box_iou<Cpu>));
  m.impl("box_iou_backward", TORCH_BOX(&box_iou_backward<Cpu>));
  m.impl("batched_nms_3d", TORCH_BOX(+nms));
}

}  // namespace dp::boxes
