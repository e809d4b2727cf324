// Plays a GPU on the host: each lane of a warp is a coroutine, and a shuffle is where they meet.
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <utility>

namespace lanes {
static ucontext_t scheduler, contexts[32];
static long long offered[2][32];
static int current, shuffles[32];
static bool finished[32];
static unsigned first_thread;
static long long* words;

template <class T> T shuffle_xor(T x, int mask) {
  const int lane = current, turn = shuffles[lane]++ % 2;
  memcpy(&offered[turn][lane], &x, sizeof x);
  swapcontext(&contexts[lane], &scheduler);
  memcpy(&x, &offered[turn][lane ^ mask], sizeof x);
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

static void run(void (*lane)(), int threads, long long* arguments) {
  static char stacks[32][1 << 16];
  words = arguments;
  // Backwards, so that nothing can rely on the order of warps.
  for (int warp = threads / 32 - 1; warp >= 0; --warp) {
    first_thread = 32 * warp;
    for (int n = 0; n < 32; ++n) {
      getcontext(&contexts[n]);
      contexts[n].uc_stack = {.ss_sp = stacks[n], .ss_size = sizeof stacks[n]};
      contexts[n].uc_link = &scheduler;
      makecontext(&contexts[n], lane, 0);
      finished[n] = shuffles[n] = 0;
    }
    while (!finished[0]) {
      for (current = 0; current < 32; ++current) swapcontext(&scheduler, &contexts[current]);
      for (int n = 0; n < 32; ++n)
        if (finished[n] != finished[0]) abort();  // A shuffle that only some lanes reached.
    }
  }
}
}  // namespace lanes

#define LAUNCHER(name)                                              \
  extern "C" void launch(int threads, long long* arguments) {       \
    lanes::run([] { lanes::call(name); lanes::finished[lanes::current] = true; }, threads, arguments); \
  }
