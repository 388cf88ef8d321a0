// What the null GPU's runtime, driver and libraries share: the device's limits, and counters.
#pragma once

#include <driver_types.h>
#include <stdatomic.h>
#include <stdlib.h>

extern atomic_long null_launches;

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status);

// Functions that ignore their arguments, but for the first where they return a value through it.
#define SUCCEEDS(name) \
  int name() { return 0; }
#define LAUNCHES(name) \
  int name() {         \
    ++null_launches;   \
    return 0;          \
  }
#define GIVES(name, type, value) \
  int name(type* result) { return *result = (value), 0; }

static const size_t kMemory = (size_t)80 << 30;

static inline void* new_handle(void) {
  static atomic_long last = 4096;
  return (void*)(last += 16);
}

// The compute capability, such as 86.
static inline int architecture(void) { return atoi(getenv("NULL_GPU")); }

// The runtime and the driver number their attributes alike.
static inline int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return architecture() / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return architecture() % 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return 1024 * (architecture() == 90 ? 227 : architecture() == 80 ? 163 : 99);
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 48 * 1024;
    case cudaDevAttrMultiProcessorCount:
      return 132;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxGridDimX:
      return 2147483647;
    case cudaDevAttrMaxRegistersPerBlock:
      return 65536;
    default:
      return 1024;
  }
}

static inline int is_launchable(unsigned x, unsigned y, unsigned z, unsigned threads) {
  return x - 1 < 2147483647 && y - 1 < 65535 && z - 1 < 65535 && threads - 1 < 1024;
}
