// The null GPU's NVRTC, with which torch compiles a few of its kernels at run time. The real one
// needs a real driver. Every program here becomes one byte of no code.
#include "null_gpu.h"

#define ONE_BYTE(name) \
  int name(void* program, size_t* bytes) { return *bytes = 1, 0; }

GIVES(nvrtcCreateProgram, void*, new_handle())
SUCCEEDS(nvrtcCompileProgram)
SUCCEEDS(nvrtcDestroyProgram)
SUCCEEDS(nvrtcGetCUBIN)
SUCCEEDS(nvrtcGetPTX)
SUCCEEDS(nvrtcGetProgramLog)
ONE_BYTE(nvrtcGetProgramLogSize)
ONE_BYTE(nvrtcGetCUBINSize)
ONE_BYTE(nvrtcGetPTXSize)

int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, 0; }
