// What the block loop needs from Metal.
#include <metal_stdlib>
#define FUNCTION static inline
#define GLOBAL device
#define LOCAL thread
typedef long i64;

FUNCTION int as_bits(float x) { return as_type<int>(x); }
FUNCTION float as_float(int bits) { return as_type<float>(bits); }
FUNCTION int nearest(float x) { return int(metal::rint(x)); }
FUNCTION float root(float x) { return metal::precise::sqrt(x); }
FUNCTION float quotient(float a, float b) { return metal::precise::divide(a, b); }
FUNCTION float fast_quotient(float a, float b) { return quotient(a, b); }
FUNCTION float exact_root(float x) { return root(x); }
FUNCTION float exact_quotient(float a, float b) { return quotient(a, b); }
FUNCTION float multiply_add(float a, float b, float c) { return metal::fma(a, b, c); }
FUNCTION float magnitude(float x) { return metal::fabs(x); }
template <class T> FUNCTION T exchange(T x, int lanes) {
  return metal::simd_shuffle_xor(x, (unsigned short)lanes);
}
FUNCTION bool all_lanes(bool x) { return metal::simd_all(x); }
FUNCTION void sync_lanes() { metal::simdgroup_barrier(metal::mem_flags::mem_device); }
template <class T> FUNCTION GLOBAL T* as_global(GLOBAL T* pointer) { return pointer; }
FUNCTION float from_half(unsigned short bits) { return float(as_type<half>(bits)); }
FUNCTION unsigned short to_half(float x) { return as_type<unsigned short>(half(x)); }
