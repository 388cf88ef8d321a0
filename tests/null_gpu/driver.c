// The null GPU's libcuda.so.1, as far as Triton and torch's run-time compiler use it.
#include <stdint.h>

#include "null_gpu.h"

enum { kInvalidValue = 1, kMaxThreadsPerBlock = 0 };  // as cuda.h numbers them

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuDeviceGet, int, 0)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuCtxGetLimit, size_t, 0)
GIVES(cuCtxGetCurrent, void*, (void*)16)
GIVES(cuDevicePrimaryCtxRetain, void*, (void*)16)
GIVES(cuModuleLoad, void*, new_handle())
GIVES(cuModuleLoadData, void*, new_handle())
GIVES(cuModuleGetFunction, void*, new_handle())
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0, *is_active = 1;
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute) {
  *value = device_attribute(attribute);
  return 0;
}

int cuFuncGetAttribute(int* value, int attribute) {
  *value = attribute == kMaxThreadsPerBlock ? 1024 : 0;
  return 0;
}

int cuGetErrorString(int error, const char** text) {
  *text = "the null GPU refuses this launch's grid or block";
  return 0;
}

// The runtime and the driver number a capture's states alike.
int cuStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}

// Triton asks for each pointer's address on the device.
int cuPointerGetAttribute(uint64_t* address, int attribute, uint64_t pointer) {
  *address = pointer;
  return 0;
}

int cuLaunchKernel(void* kernel, unsigned x, unsigned y, unsigned z, unsigned block_x,
                   unsigned block_y, unsigned block_z) {
  ++null_launches;
  return is_launchable(x, y, z, block_x * block_y * block_z) ? 0 : kInvalidValue;
}

// The configuration starts with the grid's and the block's sizes.
int cuLaunchKernelEx(const unsigned* sizes, void* kernel) {
  return cuLaunchKernel(kernel, sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]);
}
