// The null GPU's cuBLAS and cuDNN. torch prepares each product and convolution as it would on a
// GPU, and the library then counts one launch.
#include <stdint.h>
#include <string.h>

#include "null_gpu.h"

GIVES(cublasCreate_v2, void*, new_handle())
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasSgetrsBatched)
LAUNCHES(cublasStrsmBatched)

// Inverting a batch of matrices: none is singular.
int cublasSgetrfBatched(void* handle, int n, void* a, int lda, int* pivots, int* info, int batch) {
  return memset(info, 0, batch * sizeof(int)), 0;
}

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* product, void* a, void* b, void* c, void* d,
                                   void* preference, int wanted, char* results, int* found) {
  memset(results, 0, 96);  // one result, which needs no workspace
  *found = 1;
  return 0;
}

GIVES(cudnnCreate, void*, new_handle())
SUCCEEDS(cudnnSetStream)
SUCCEEDS(cudnnBackendSetAttribute)
SUCCEEDS(cudnnBackendFinalize)
SUCCEEDS(cudnnBackendDestroyDescriptor)
LAUNCHES(cudnnBackendExecute)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnBatchNormalizationBackwardEx)

int cudnnGetStream(void* handle, void** stream) { return *stream = NULL, 0; }
int cudnnBackendCreateDescriptor(int kind, void** descriptor) {
  return *descriptor = new_handle(), 0;
}

enum { kInt64 = 3, kDescriptor = 15 };  // as cudnn_graph.h numbers the types

// There is one engine for everything. It has no notes, and needs no workspace.
int cudnnBackendGetAttribute(void* descriptor, int name, int type, int64_t wanted, int64_t* count,
                             void* values) {
  if (count) *count = type == kDescriptor || type == kInt64;
  if (values && wanted && type == kInt64) *(int64_t*)values = 0;
  return 0;
}

// The size is the last of this many arguments.
#define NEEDS_NO_MEMORY(name, ...) \
  int name(__VA_ARGS__, size_t* bytes) { return *bytes = 0, 0; }
#define THREE long, long, long

NEEDS_NO_MEMORY(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, THREE, THREE, long, long)
NEEDS_NO_MEMORY(cudnnGetBatchNormalizationBackwardExWorkspaceSize, THREE, THREE, THREE, long)
NEEDS_NO_MEMORY(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, THREE, long, long)
