// What the card says about itself. PHANTOM_SM, PHANTOM_GPUS and PHANTOM_GIB choose it.
#include "phantom.h"
#include <dlfcn.h>

enum { CUDA_VERSION = 13000, PROCESSORS = 132, THREADS = 1024, REGISTERS = 65536, WARP = 32 };
enum { GRID_X = 2147483647, GRID_YZ = 65535, STATIC_SHARED = 48 << 10, BUS_BITS = 5120 };
static __thread int device;

static int sm(void) { return setting("PHANTOM_SM", 90); }

// Triton refuses a kernel that needs more.
static int shared_memory(void) { return (sm() == 80 ? 163 : sm() < 90 || sm() >= 120 ? 99 : 227) << 10; }

size_t memory_size(void) { return setting("PHANTOM_GIB", 79) << 30; }

int new_handle(void *out) {
  static long last = 0x1000;
  *(long *)out = __atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
  return 0;
}

cudaError_t cudaGetDeviceCount(int *count) { *count = setting("PHANTOM_GPUS", 1); return 0; }
cudaError_t cudaGetDevice(int *index) { *index = device; return 0; }
cudaError_t cudaSetDevice(int index) { device = index; return 0; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDA_VERSION; return 0; }

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorMemoryAllocation: return "out of memory";
    default: return "invalid argument";
  }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int index) {
  *card = (struct cudaDeviceProp){
      .major = sm() / 10,
      .minor = sm() % 10,
      .totalGlobalMem = memory_size(),
      .memoryBusWidth = BUS_BITS,
      .l2CacheSize = 50 << 20,
      .multiProcessorCount = PROCESSORS,
      .warpSize = WARP,
      .maxThreadsPerBlock = THREADS,
      .maxThreadsPerMultiProcessor = 2 * THREADS,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {THREADS, THREADS, 64},
      .maxGridSize = {GRID_X, GRID_YZ, GRID_YZ},
      .regsPerBlock = REGISTERS,
      .regsPerMultiprocessor = REGISTERS,
      .sharedMemPerBlock = STATIC_SHARED,
      .sharedMemPerBlockOptin = shared_memory(),
      .sharedMemPerMultiprocessor = shared_memory() + 1024,
      .unifiedAddressing = 1,
      .pciBusID = index,
  };
  sprintf(card->name, "phantom sm_%d", sm());
  return 0;
}

static int attribute(enum cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return sm() / 10;
    case cudaDevAttrComputeCapabilityMinor: return sm() % 10;
    case cudaDevAttrGlobalMemoryBusWidth: return BUS_BITS;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return PROCESSORS;
    case cudaDevAttrWarpSize: return WARP;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return THREADS;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2 * THREADS;
    case cudaDevAttrMaxGridDimX: return GRID_X;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return GRID_YZ;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return REGISTERS;
    case cudaDevAttrMaxSharedMemoryPerBlock: return STATIC_SHARED;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_memory();
    default: return 0;
  }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int index) {
  *value = attribute(which);
  return 0;
}

// PyTorch's attention refuses a kernel that was built for another card.
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *of, const void *kernel) {
  *of = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = THREADS, .numRegs = 32, .ptxVersion = sm() == 89 ? 86 : sm() / 10 * 10, .binaryVersion = sm()};
  return 0;
}

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void *)succeed;
  if (result) *result = cudaDriverEntryPointSuccess;
  return 0;
}

// The driver's own names for the same, which Triton and Inductor call.
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuCtxGetDevice(int *index) { return cudaGetDevice(index); }
int cuDeviceGet(int *out, int index) { *out = index; return 0; }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDeviceGetAttribute(int *value, int which, int index) { return cudaDeviceGetAttribute(value, which, index); }
int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *active) { *flags = 0, *active = 1; return 0; }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuGetErrorString(int error, const char **text) { *text = cudaGetErrorString(error); return 0; }

int cuFuncGetAttribute(int *value, int which) {
  enum { MAX_THREADS = 0, NUM_REGISTERS = 4 };
  *value = which == MAX_THREADS ? THREADS : which == NUM_REGISTERS ? 32 : 0;
  return 0;
}

// NVML, which the allocator asks whether its expandable segments can be shared between machines.
int nvmlDeviceGetCount_v2(int *count) { return cudaGetDeviceCount(count); }
int nvmlDeviceGetComputeRunningProcesses(void *card, int *count) { return *count = 0; }

// PyTorch bars a forked child from CUDA, which a real driver does not survive. The phantom does,
// and a fork spares each test the seconds of importing PyTorch.
int __register_atfork(void *prepare, void *parent, void *child, void *library) {
  Dl_info caller;
  if (dladdr(child, &caller) && strstr(caller.dli_fname, "libtorch_python")) return 0;
  int (*real)(void *, void *, void *, void *) = dlsym(RTLD_NEXT, "__register_atfork");
  return real(prepare, parent, child, library);
}
