// The loads, stores and reductions that all kernels share. A warp of 32 lanes takes one block at a
// time. A lane holds PER_LANE of its elements, four neighbours out of every 128, so that the warp's
// loads and stores are wide and contiguous.
#define EACH _Pragma("unroll") for (int j = 0; j < PER_LANE; ++j)
#define EACH_QUAD _Pragma("unroll") for (int j = 0; j < PER_LANE; j += 4)
#define IN_QUAD _Pragma("unroll") for (int k = 0; k < 4; ++k)
#define ACROSS_LANES _Pragma("unroll") for (int lanes = 16; lanes > 0; lanes /= 2)

// A lane's position: the index of its first element, how many valid elements follow from there, and
// whether it may load four at once. AWAY gives its other elements' offsets, which are constants.
struct Place { unsigned first; int left; bool wide; };
#define AWAY(j) ((j) / 4 * 128 + (j) % 4)

// Each kind of element: what is stored, and what is computed with.
template <class S, class V> struct Plain {
  typedef S Stored;
  typedef V Value;
  FUNCTION V widen(S x) { return V(x); }
  FUNCTION S narrow(V x) { return S(x); }
};
struct Float16 {
  typedef unsigned short Stored;
  typedef float Value;
  FUNCTION float widen(unsigned short x) { return from_half(x); }
  FUNCTION unsigned short narrow(float x) { return to_half(x); }
};
struct BFloat16 {
  typedef unsigned short Stored;
  typedef float Value;
  FUNCTION float widen(unsigned short x) { return as_float(int(unsigned(x) << 16)); }
  FUNCTION unsigned short narrow(float x) { return (unsigned short)(unsigned(as_bits(x)) >> 16); }
};
// A buffer's entry for a whole block. The only ones of 16 bits are bfloat16.
template <class T> FUNCTION T block_entry(T x) { return x; }
FUNCTION float block_entry(unsigned short x) { return BFloat16::widen(x); }
template <class S> struct alignas(4 * sizeof(S)) Quad { S item[4]; };

template <int PER_LANE, class Kind>
FUNCTION void load(const GLOBAL typename Kind::Stored* base, Place at, LOCAL typename Kind::Value* out) {
  typedef Quad<typename Kind::Stored> Four;
  base += at.first;
  if (at.wide) {
    EACH_QUAD {
      const Four four = *(const GLOBAL Four*)(base + AWAY(j));
      IN_QUAD out[j + k] = Kind::widen(four.item[k]);
    }
  } else {
    EACH out[j] = AWAY(j) < at.left ? Kind::widen(base[AWAY(j)]) : 0;
  }
}

template <int PER_LANE, class Kind>
FUNCTION void store(GLOBAL typename Kind::Stored* base, Place at, const LOCAL typename Kind::Value* in) {
  typedef Quad<typename Kind::Stored> Four;
  base += at.first;
  if (at.wide) {
    EACH_QUAD {
      Four four;
      IN_QUAD four.item[k] = Kind::narrow(in[j + k]);
      *(GLOBAL Four*)(base + AWAY(j)) = four;
    }
  } else {
    EACH if (AWAY(j) < at.left) base[AWAY(j)] = Kind::narrow(in[j]);
  }
}

// Codes of 4 or 2 BITS. `sign` is their sign bit, or 0 if they have none. No two lanes share a byte.
template <int BITS, int sign> FUNCTION int unpack(int codes, int k) {
  return (((codes >> (BITS * k)) & ((1 << BITS) - 1)) ^ sign) - sign;
}

template <int PER_LANE, int BITS, int sign>
FUNCTION void load_packed(const GLOBAL unsigned char* base, Place at, LOCAL int* out) {
  EACH_QUAD {
    const int index = AWAY(j);
    const GLOBAL unsigned char* bytes = base + at.first / (8 / BITS) + index / (8 / BITS);
    const int four = at.wide ? (BITS == 4 ? int(*(const GLOBAL unsigned short*)bytes) : int(bytes[0]))
        : (index < at.left ? bytes[0] : 0) | (BITS == 4 && index + 2 < at.left ? bytes[1] << 8 : 0);
    IN_QUAD out[j + k] = unpack<BITS, sign>(four, k);
  }
}

template <int PER_LANE, int BITS, int sign>
FUNCTION void store_packed(GLOBAL unsigned char* base, Place at, const LOCAL int* in) {
  EACH_QUAD {
    const int index = AWAY(j);
    GLOBAL unsigned char* bytes = base + at.first / (8 / BITS) + index / (8 / BITS);
    int four = 0;
    IN_QUAD four |= (in[j + k] & ((1 << BITS) - 1)) << (BITS * k);
    if (BITS == 4 && at.wide) {
      *(GLOBAL unsigned short*)bytes = (unsigned short)four;
    } else {
      if (at.wide || index < at.left) bytes[0] = (unsigned char)four;
      if (BITS == 4 && index + 2 < at.left) bytes[1] = (unsigned char)(four >> 8);
    }
  }
}

template <class T> FUNCTION T larger(T a, T b) { return a < b ? b : a; }
template <class T> FUNCTION T smaller(T a, T b) { return a > b ? b : a; }

#ifndef HAS_WARP_REDUCTIONS
FUNCTION int warp_max(int x) {
  ACROSS_LANES x = larger(x, exchange(x, lanes));
  return x;
}
FUNCTION int warp_min(int x) {
  ACROSS_LANES x = smaller(x, exchange(x, lanes));
  return x;
}
FUNCTION int warp_sum(int x) {
  ACROSS_LANES x += exchange(x, lanes);
  return x;
}
#endif

template <int PER_LANE> FUNCTION int block_max(const LOCAL int* x) {
  int best = x[0];
  EACH best = larger(best, x[j]);
  return warp_max(best);
}

template <int PER_LANE> FUNCTION int block_min(const LOCAL int* x) {
  int best = x[0];
  EACH best = smaller(best, x[j]);
  return warp_min(best);
}

template <int PER_LANE> FUNCTION int block_sum(const LOCAL int* x) {
  int sum = 0;
  EACH sum += x[j];
  return warp_sum(sum);
}

FUNCTION bool is_finite(float x) { return magnitude(x) < as_float(0x7f800000); }
