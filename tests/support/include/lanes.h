// Plays a Metal GPU on the host: each lane of a warp is a coroutine, and they meet at each
// shuffle, vote or barrier.
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <utility>

namespace lanes {
struct Coroutine { ucontext_t context; jmp_buf registers; bool suspended; };
static Coroutine scheduler, coroutines[32];
static long long offered[2][32];
static int current, meetings[32];
static bool finished[32];
static unsigned first_thread;
static long long* words;

// swapcontext makes a system call, so it is kept for AddressSanitizer, which can follow nothing else.
static void transfer(Coroutine& from, Coroutine& to) {
#ifdef __SANITIZE_ADDRESS__
  swapcontext(&from.context, &to.context);
#else
  from.suspended = true;
  if (_setjmp(from.registers)) return;
  if (to.suspended) _longjmp(to.registers, 1);
  setcontext(&to.context);
#endif
}

// Waits for the whole warp, and returns what each lane brought.
template <class T> const long long* meet(T x) {
  long long* values = offered[meetings[current]++ % 2];
  memcpy(&values[current], &x, sizeof x);
  transfer(coroutines[current], scheduler);
  return values;
}

template <class T> T shuffle_xor(T x, int mask) {
  const long long* values = meet(x);
  memcpy(&x, &values[current ^ mask], sizeof x);
  return x;
}

static bool all(bool x) {
  const long long* values = meet<long long>(x);
  for (int n = 0; n < 32; ++n) x &= values[n];
  return x;
}

template <class To, class From> To reinterpret(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

// Arguments come as 64-bit words. Metal's two `unsigned` ones are the thread's and the lane's index.
template <class T> struct Argument {
  static T at(int index, int) { return (T)words[index]; }
};
template <> struct Argument<const long&> {
  static const long& at(int index, int) { return *(const long*)&words[index]; }
};
template <> struct Argument<unsigned> {
  static unsigned at(int index, int count) { return index + 1 == count ? current : first_thread + current; }
};
template <class... A, size_t... I> void call(void (*f)(A...), std::index_sequence<I...>) {
  f(Argument<A>::at(I, sizeof...(A))...);
}
template <class... A> void call(void (*f)(A...)) { call(f, std::index_sequence_for<A...>()); }

static void (*kernel_call)();
static void serve_warps() {
  for (;;) {
    kernel_call();
    finished[current] = true;
    transfer(coroutines[current], scheduler);
  }
}

static void run(void (*lane)(), int threads, long long* arguments) {
  static char stacks[32][1 << 18];
  for (int n = 0; n < 32 && !kernel_call; ++n) {
    ucontext_t& context = coroutines[n].context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks[n], .ss_size = sizeof stacks[n]};
    makecontext(&context, serve_warps, 0);
  }
  kernel_call = lane;
  words = arguments;
  // Backwards, so that nothing can rely on the order of warps.
  for (int warp = threads / 32 - 1; warp >= 0; --warp) {
    first_thread = 32 * warp;
    for (int n = 0; n < 32; ++n) finished[n] = meetings[n] = 0;
    while (!finished[0]) {
      for (current = 0; current < 32; ++current) transfer(scheduler, coroutines[current]);
      for (int n = 0; n < 32; ++n)
        if (finished[n] != finished[0]) abort();  // A meeting that only some lanes reached.
    }
  }
}
}  // namespace lanes

#define LAUNCHER(name)                                        \
  extern "C" void launch(int threads, long long* arguments) { \
    lanes::run([] { lanes::call(name); }, threads, arguments); \
  }
