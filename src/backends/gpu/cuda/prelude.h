// What the block loop needs from CUDA. It includes no header, so NVRTC needs no toolkit.
#pragma nv_diag_suppress 177  // Not every kernel uses every function.
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#ifndef FEWER_RESIDENT  // For launch bounds. nvrtc.py sets it to 1 for a kernel that would spill.
#define FEWER_RESIDENT 0
#endif
// Before Volta a kernel cannot point at its arguments, so each thread works on a copy of them.
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif
typedef long long i64;

FUNCTION int as_bits(float x) { return __float_as_int(x); }
FUNCTION float as_float(int bits) { return __int_as_float(bits); }
FUNCTION int nearest(float x) { return __float2int_rn(x); }
FUNCTION double root(double x) { return __dsqrt_rn(x); }
FUNCTION double quotient(double a, double b) { return __ddiv_rn(a, b); }
FUNCTION float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
FUNCTION double multiply_add(double a, double b, double c) { return __fma_rn(a, b, c); }
FUNCTION float magnitude(float x) { return fabsf(x); }
FUNCTION double magnitude(double x) { return fabs(x); }
FUNCTION double as_double(i64 bits) { return __longlong_as_double(bits); }
template <class T> FUNCTION T exchange(T x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
template <class T> FUNCTION T from_first_lane(T x) { return __shfl_sync(~0u, x, 0); }
FUNCTION bool all_lanes(bool x) { return __all_sync(~0u, x); }
// Unlike a shuffle or a vote, it also orders the lanes' loads and stores.
FUNCTION void sync_lanes() { __syncwarp(); }
FUNCTION bool is_finite(double x) { return fabs(x) < as_double(0x7ff0000000000000); }

#if __CUDA_ARCH__ >= 800
#define HAS_WARP_REDUCTIONS
FUNCTION int warp_max(int x) { return __reduce_max_sync(~0u, x); }
FUNCTION int warp_min(int x) { return __reduce_min_sync(~0u, x); }
FUNCTION int warp_sum(int x) { return __reduce_add_sync(~0u, x); }
#endif

// The compiler cannot tell where an address from a table points, and would use generic loads.
template <class T> FUNCTION T* as_global(T* pointer) {
  asm("" : "+l"(pointer));  // Keeps the compiler from recomputing the address for each block.
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}
// Correctly rounded. They call subroutines, which cost registers.
FUNCTION float exact_root(float x) { return __fsqrt_rn(x); }
FUNCTION float exact_quotient(float a, float b) { return __fdiv_rn(a, b); }
// Within two units in the last place.
FUNCTION float root(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
FUNCTION float quotient(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
// As `quotient`, except that a subnormal b or 1 / b is taken as zero.
FUNCTION float fast_quotient(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return __fmul_rn(a, b);
}
FUNCTION float from_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
FUNCTION unsigned short to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
