// The CUDA runtime of the null GPU. Device memory is host memory, and a launch is only counted.
//
// Streams can be captured. A wait, which a real capture forbids, fails here too and invalidates the
// capture. Functions that are not defined here remain those of torch's own runtime.
#include <dlfcn.h>
#include <driver_types.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "null_gpu.h"

atomic_long null_launches, null_waits;
int null_has_values;    // whether copies from the host move any bytes
int null_launch_error;  // what every launch of dp_kernels' CUDA library returns

static cudaStream_t captured;  // one stream at a time
static enum cudaStreamCaptureStatus capture_status;
static unsigned long long capture_id;
static _Thread_local int captures;  // whether this thread began the capture
static _Thread_local enum cudaStreamCaptureMode capture_mode;
static _Thread_local cudaError_t last_error;

static cudaError_t fail(cudaError_t error) { return last_error = error; }

static cudaError_t wait_for(cudaStream_t stream) {
  ++null_waits;
  const int is_strict = captures && capture_mode != cudaStreamCaptureModeRelaxed;
  const int is_illegal = captured && (is_strict || stream == captured);
  if (!is_illegal) return cudaSuccess;
  capture_status = cudaStreamCaptureStatusInvalidated;
  return fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// The device.

SUCCEEDS(cudaSetDevice)
GIVES(cudaGetDevice, int, 0)
GIVES(cudaGetDeviceCount, int, 1)
GIVES(cudaDriverGetVersion, int, 13000)
GIVES(cudaRuntimeGetVersion, int, 13000)

cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int device) {
  *value = device_attribute(attribute);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "Null GPU",
      .major = device_attribute(cudaDevAttrComputeCapabilityMajor),
      .minor = device_attribute(cudaDevAttrComputeCapabilityMinor),
      .multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount),
      .sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .totalGlobalMem = kMemory,
      .l2CacheSize = 50 << 20,
      .warpSize = 32,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
  };
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags, int* found) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  *function = dlsym(driver, name) ?: dlsym(driver, "cuInit");  // which only succeeds
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Memory. A page costs nothing until it is written, and its size lies in the page before it.

enum { kPage = 4096 };

cudaError_t cudaMalloc(char** memory, size_t bytes) {
  size_t* start = mmap(NULL, bytes + kPage, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  *start = bytes + kPage;
  *memory = (char*)start + kPage;
  return cudaSuccess;
}

cudaError_t cudaFree(char* memory) {
  if (memory) munmap(memory - kPage, *(size_t*)(memory - kPage));
  return cudaSuccess;
}

// Pinned memory is handed out in order from one range, by which it is known, and is never reused.
static char* pinned;
static atomic_size_t pinned_bytes;

__attribute__((constructor)) static void reserve_pinned_memory(void) {
  cudaMalloc(&pinned, kMemory);
}

cudaError_t cudaHostAlloc(char** memory, size_t bytes) {
  *memory = pinned + atomic_fetch_add(&pinned_bytes, (bytes / kPage + 1) * kPage);
  return pinned && pinned_bytes <= kMemory ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

SUCCEEDS(cudaFreeHost)

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = *total = kMemory;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, char* pointer) {
  const int is_pinned = pointer >= pinned && pointer < pinned + pinned_bytes;
  *attributes = (struct cudaPointerAttributes){.type = is_pinned ? cudaMemoryTypeHost : 0};
  return cudaSuccess;
}

static int runs_now(cudaStream_t stream) { return !captured || stream != captured; }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  ++null_launches;
  const int moves =
      kind == cudaMemcpyHostToDevice ? null_has_values : kind == cudaMemcpyDeviceToHost;
  if (moves && runs_now(stream)) memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, NULL);
  return wait_for(NULL);
}

LAUNCHES(cudaMemsetAsync)

// Streams and events.

GIVES(cudaStreamCreateWithPriority, void*, new_handle())
GIVES(cudaStreamCreateWithFlags, void*, new_handle())
GIVES(cudaEventCreateWithFlags, void*, new_handle())
GIVES(cudaEventElapsedTime, float, 1)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(stream); }
cudaError_t cudaDeviceSynchronize(void) { return wait_for(NULL); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(NULL); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -3;
  return cudaSuccess;
}

// Graphs.

GIVES(cudaGraphInstantiateWithFlags, void*, new_handle())
GIVES(cudaUserObjectCreate, void*, new_handle())
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaGraphRetainUserObject)
SUCCEEDS(cudaUserObjectRelease)
LAUNCHES(cudaGraphLaunch)

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode* mode) {
  const enum cudaStreamCaptureMode before = capture_mode;
  capture_mode = *mode, *mode = before;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream) {
  if (captured || !stream) return fail(cudaErrorStreamCaptureUnsupported);
  captured = stream, captures = 1, ++capture_id;
  capture_status = cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (stream != captured) return fail(cudaErrorStreamCaptureUnmatched);
  captured = NULL, captures = 0;
  const int is_valid = capture_status == cudaStreamCaptureStatusActive;
  *graph = is_valid ? new_handle() : NULL;
  return is_valid ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  *status = runs_now(stream) ? cudaStreamCaptureStatusNone : capture_status;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph) {
  if (id) *id = capture_id;
  if (graph) *graph = new_handle();
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

// Kernels.

SUCCEEDS(cudaFuncSetAttribute)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(__cudaGetKernel, void*, (void*)1)

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024,
                                            .numRegs = 32,
                                            .ptxVersion = architecture(),
                                            .binaryVersion = architecture()};
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block) {
  ++null_launches;
  const int fits = is_launchable(grid.x, grid.y, grid.z, block.x * block.y * block.z);
  return fits ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block) {
  return cudaLaunchKernel(kernel, grid, block);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim);
}

// Takes the place of the function of this name in csrc/common/launch_cuda.cu.
cudaError_t __wrap_cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block) {
  return null_launch_error ?: cudaLaunchKernel(kernel, grid, block);
}

// nvcc turns kernel<<<grid, block>>>() into a push, and a pop in the kernel's host stub.
static _Thread_local cudaLaunchConfig_t pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = (cudaLaunchConfig_t){grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = pushed.gridDim, *block = pushed.blockDim;
  *shared = pushed.dynamicSmemBytes, *stream = pushed.stream;
  return cudaSuccess;
}
