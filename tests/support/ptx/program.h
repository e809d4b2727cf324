// A decoded kernel, and the memory that it may touch.
#include <dlfcn.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <map>
#include <string>
#include <vector>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

// The values of CUresult that this driver returns.
enum Status {
  SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201, INVALID_PTX = 218, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700,
  ILLEGAL_INSTRUCTION = 715, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719,
  STREAM_CAPTURE_UNSUPPORTED = 900, STREAM_CAPTURE_INVALIDATED = 901,
};
struct Trap { Status status; std::string reason; };

// A register has a value in each lane. A value of a narrower type is in the low bytes.
typedef u64 Register[32];
template <class T> T as(u64 bits) {
  T value;
  memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T> u64 bits_of(T value) { return u64(value); }
static u64 bits_of(float value) { return __builtin_bit_cast(u32, value); }
static u64 bits_of(double value) { return __builtin_bit_cast(u64, value); }

// A set of lanes is a mask of 32 bits.
#define EACH_LANE(lanes) for (u32 rest = lanes, lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

struct Instruction;
typedef void (*Handler)(const Instruction&, Register*, u32 lanes);
struct Instruction {
  // A COLLECTIVE instruction waits for the whole warp.
  enum { PLAIN, COLLECTIVE, BRANCH, EXIT } kind = PLAIN;
  Handler run = nullptr;
  // The register that holds its predicate, or -1, and the value at which it runs.
  int guard = -1;
  bool runs_if = true;
  // Registers, in the order of the text. Constants have registers too.
  int count = 0, operands[10] = {};
  // What a load or a store adds to its address, or the bits of the register that a move packs.
  int64_t offset = 0;
  // A branch with several targets chooses by its first operand.
  std::vector<int> targets;
  std::string text;
};

// The first registers hold what the launch provides.
enum { THREAD, BLOCK, BLOCK_SIZE, LANE, PARAMETERS, STACK, DISCARDED, FIRST_FREE };
struct Program {
  std::string name;
  std::vector<Instruction> instructions;
  std::vector<std::pair<int, u64>> constants;
  int registers = FIRST_FREE;
  size_t parameter_bytes = 0, stack_bytes = 0;
};

// The device's memory is the process's, less these ranges of host memory that is not pinned. They
// do not overlap. Each key is a range's end, and its value the start.
static std::map<u64, u64> unpinned;
// With AddressSanitizer's runtime preloaded, this knows the bounds of every allocation.
static const auto is_poisoned = (void* (*)(u64, size_t))dlsym(RTLD_DEFAULT, "__asan_region_is_poisoned");

static void* checked(u64 address, size_t size) {
  if (address % size) throw Trap{MISALIGNED_ADDRESS, "a misaligned address"};
  if (address < 1 << 16 || address >> 48) throw Trap{ILLEGAL_ADDRESS, "a value that is no address"};
  if (auto range = unpinned.upper_bound(address); range != unpinned.end() && range->second < address + size)
    throw Trap{ILLEGAL_ADDRESS, "host memory that is not pinned"};
  if (is_poisoned && is_poisoned(address, size)) throw Trap{ILLEGAL_ADDRESS, "an address out of bounds"};
  return (void*)address;
}
