// A stand-in for libcuda.so.1 that interprets PTX on the host. A launch has finished when it returns.
#include <sys/mman.h>

#include <mutex>

#include "program.h"
#include "instructions.h"
#include "parser.h"
#include "warps.h"

static std::mutex lock;
static bool is_initialized;
static thread_local std::vector<void*> contexts;
static std::map<void*, size_t> pinned;
static enum { NONE, ACTIVE, INVALIDATED } capture;
static u64 seed;
static std::string last_trap;

// Runs a call that needs a current context, and turns a trap into its status.
template <class F> int in_context(F call) {
  const std::lock_guard guard(lock);
  if (contexts.empty()) return INVALID_CONTEXT;
  try {
    return call(), SUCCESS;
  } catch (const Trap& trap) {
    last_trap = trap.reason;
    return trap.status;
  }
}

static void refuse_during_capture() {
  if (capture == NONE) return;
  capture = INVALIDATED;
  throw Trap{STREAM_CAPTURE_UNSUPPORTED, "a call that is not allowed while a stream is captured"};
}

extern "C" {
// For ptx_driver.py.
void set_seed(u64 value) { seed = value; }
const char* trap_reason() { return last_trap.c_str(); }
size_t pinned_bytes() {
  size_t total = 0;
  for (auto [_, size] : pinned) total += size;
  return total;
}
void mark_unpinned(char* start, size_t size) {
  const std::lock_guard guard(lock);
  unpinned[u64(start + size)] = u64(start);
}
void unmark_unpinned(char* start, size_t size) {
  const std::lock_guard guard(lock);
  unpinned.erase(u64(start + size));
}

int cuInit(unsigned) { return is_initialized = true, SUCCESS; }
int cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
int cuDeviceGet(int* device, int number) { return *device = number, !is_initialized ? NOT_INITIALIZED : number < 8 ? SUCCESS : INVALID_DEVICE; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = 1 + device, SUCCESS; }
int cuCtxPushCurrent(void* context) { return contexts.push_back(context), SUCCESS; }
int cuCtxGetCurrent(void** context) { return *context = contexts.empty() ? nullptr : contexts.back(), SUCCESS; }
int cuCtxPopCurrent(void** context) { return in_context([&] { *context = contexts.back(), contexts.pop_back(); }); }
int cuCtxSynchronize() { return in_context(refuse_during_capture); }

// Capture only forbids calls here. host_gpu.Graph records the launches, beside torch's operations.
int cuStreamBeginCapture(void*, int) { return capture = ACTIVE, SUCCESS; }
int cuStreamEndCapture(void*, void** graph) {
  const Status status = capture == ACTIVE ? SUCCESS : STREAM_CAPTURE_INVALIDATED;
  return *graph = nullptr, capture = NONE, status;
}

int cuMemHostAlloc(void** address, size_t size, unsigned) {
  return in_context([&] {
    refuse_during_capture();
    *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*address == MAP_FAILED) throw Trap{size ? OUT_OF_MEMORY : INVALID_VALUE, "an allocation"};
    memset(*address, 0xff, pinned[*address] = size);
  });
}

// The addresses are never used again, so a kernel that still has them traps.
int cuMemFreeHost(void* address) {
  return in_context([&] {
    refuse_during_capture();
    if (!pinned.count(address)) throw Trap{INVALID_VALUE, "an address that was not allocated"};
    const size_t size = pinned.extract(address).mapped();
    mmap(address, size, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unpinned[u64(address) + size] = u64(address);
  });
}

struct Module { Program program; void* context; };
int cuModuleLoadData(Module** module, const char* image) {
  return in_context([&] { *module = new Module{Parser().parse(image), contexts.back()}; });
}
int cuModuleGetFunction(Module** function, Module* module, const char* name) {
  return *function = module, module->program.name == name ? SUCCESS : NOT_FOUND;
}

int cuLaunchKernel(const Module* function, u32 blocks, u32 blocks_y, u32 blocks_z, u32 threads, u32 threads_y,
                   u32 threads_z, u32 shared_bytes, void* stream, void** arguments, void** extra) {
  return in_context([&] {
    if (function->context != contexts.back()) throw Trap{INVALID_CONTEXT, "a kernel of another context"};
    if (!blocks || threads % 32 || blocks_y * blocks_z * threads_y * threads_z != 1) throw Trap{INVALID_VALUE, "the grid"};
    const char* first = (char*)arguments[0];
    const std::vector<char> parameters(first, first + function->program.parameter_bytes);
    run_grid(function->program, blocks, threads, parameters.data(), Random{seed++});
  });
}

// cuda-bindings finds every other function through this one.
int cuGetProcAddress_v2(const char* name, void** function, int, u64, int* status) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, name);
  if (status) *status = !*function;
  return SUCCESS;
}
}
