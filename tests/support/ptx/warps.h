// Runs a grid. Warps take turns in a random order. So do a warp's lanes, which meet only at
// collective instructions: between two of those, some lanes go the whole way before others start.
#include <algorithm>

// SplitMix64.
struct Random {
  u64 state;
  u32 operator()() {
    u64 x = state += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    return (x ^ x >> 27) * 0x94d049bb133111eb >> 32;
  }
};

class Warp {
 public:
  void start(const Program& kernel, u64 number, u32 block_size, const void* parameters) {
    if (program != &kernel) {
      program = &kernel;
      storage.resize(std::max(storage.size(), 32 * size_t(kernel.registers)));
      registers = (Register*)storage.data();
      stack.resize(32 * kernel.stack_bytes);
      for (auto [index, value] : kernel.constants) std::fill_n(registers[index], 32, value);
    }
    EACH_LANE(~0u) {
      registers[THREAD][lane] = (32 * number + lane) % block_size;
      registers[BLOCK][lane] = 32 * number / block_size;
      registers[BLOCK_SIZE][lane] = block_size;
      registers[LANE][lane] = lane;
      registers[PARAMETERS][lane] = u64(parameters);
      registers[STACK][lane] = u64(stack.data() + lane * kernel.stack_bytes);
      positions[lane] = 0;
    }
    running = ~0u, waiting = 0;
  }

  // Lets some of the lanes run until they wait or exit. Returns false once all have exited.
  bool take_turn(Random& random) {
    const u32 some = running & random();
    try {
      run(some && random() % 2 ? some : running);
      if (!running && waiting) meet();
    } catch (Trap& trap) {
      trap.reason += ", at `" + current->text + "`";
      throw;
    }
    return running;
  }

 private:
  const Program* program = nullptr;
  const Instruction* current;
  std::vector<u64> storage;
  std::vector<char> stack;
  Register* registers;
  int positions[32];
  u32 running, waiting;

  u32 enabled(const Instruction& it, u32 lanes) const {
    if (it.guard >= 0) EACH_LANE(lanes) lanes ^= u32(bool(u8(registers[it.guard][lane])) != it.runs_if) << lane;
    return lanes;
  }

  // The lanes that are furthest behind go first, so those that a branch parted soon run together again.
  void run(u32 chosen) {
    while (chosen &= running) {
      int position = INT32_MAX;
      u32 lanes = 0;
      EACH_LANE(chosen) position = std::min(position, positions[lane]);
      EACH_LANE(chosen) lanes |= u32(positions[lane] == position) << lane;
      int rejoin = INT32_MAX;
      EACH_LANE(chosen & ~lanes) rejoin = std::min(rejoin, positions[lane]);
      run_together(lanes, position, rejoin);
    }
  }

  void run_together(u32 lanes, int position, int rejoin) {
    while (position < rejoin) {
      const Instruction& it = *(current = &program->instructions[position++]);
      const u32 active = enabled(it, lanes);
      if (!active) continue;
      if (it.kind == it.PLAIN) {
        it.run(it, registers, active);
      } else if (it.kind == it.BRANCH && active == lanes && !it.count) {
        position = it.targets[0];
      } else {
        EACH_LANE(lanes) positions[lane] = position;
        if (it.kind == it.BRANCH) EACH_LANE(active) positions[lane] = it.targets.at(it.count ? u32(OPERAND(0)[lane]) : 0);
        else running &= ~active;
        if (it.kind == it.COLLECTIVE) waiting |= active;
        return;
      }
    }
    EACH_LANE(lanes) positions[lane] = position;
  }

  void meet() {
    const int position = positions[__builtin_ctz(waiting)];
    const Instruction& it = *(current = &program->instructions[position - 1]);
    EACH_LANE(~0u) {
      if (!(waiting >> lane & 1) || positions[lane] != position || ~u32(OPERAND(it.count - 1)[lane]))
        throw Trap{ILLEGAL_INSTRUCTION, "a collective instruction that only part of the warp reached"};
    }
    it.run(it, registers, waiting);
    running = waiting, waiting = 0;
  }
};

static void run_grid(const Program& program, u32 blocks, u32 block_size, const void* parameters, Random random) {
  static Warp multiprocessor[4];
  std::vector<u64> queue(u64(blocks) * block_size / 32);
  for (size_t n = 0; n < queue.size(); ++n) queue[n] = n, std::swap(queue[n], queue[random() % (n + 1)]);
  const auto start_next = [&](Warp& warp) {
    if (queue.empty()) return false;
    warp.start(program, queue.back(), block_size, parameters);
    return queue.pop_back(), true;
  };
  std::vector<Warp*> resident;
  for (Warp& warp : multiprocessor) if (start_next(warp)) resident.push_back(&warp);
  while (!resident.empty()) {
    const auto chosen = resident.begin() + random() % resident.size();
    if (!(*chosen)->take_turn(random) && !start_next(**chosen)) resident.erase(chosen);
  }
}
