// The loop that CUDA and Metal share. A warp of 32 lanes takes one chunk of one tensor, a block at
// a time. A lane holds four neighbouring elements out of every 128, so that the warp's loads and
// stores are wide and contiguous.
#define BLOCK $block
#define CHUNK $chunk
#define HELD (BLOCK / 32)
#define EACH _Pragma("unroll") for (int j = 0; j < HELD; ++j)
#define EACH_QUAD _Pragma("unroll") for (int j = 0; j < HELD; j += 4)
#define IN_QUAD _Pragma("unroll") for (int k = 0; k < 4; ++k)
#define ACROSS_LANES _Pragma("unroll") for (int lanes = 16; lanes > 0; lanes /= 2)
typedef $real real;

// Where a lane is: its first element, and how many of the block's elements lie from there on.
// Its others are at fixed distances, which cost no registers.
struct Place { int first; int left; bool wide; };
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
template <class S> struct alignas(4 * sizeof(S)) Quad { S item[4]; };

template <class Kind>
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

template <class Kind>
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

// Four-bit codes. `sign` is 8 for signed ones and 0 otherwise. No two lanes share a byte.
template <int sign> FUNCTION void load_nibbles(const GLOBAL unsigned char* base, Place at, LOCAL int* out) {
  EACH_QUAD {
    const int index = AWAY(j);
    const GLOBAL unsigned char* bytes = base + (at.first >> 1) + index / 2;
    const int four = at.wide ? *(const GLOBAL unsigned short*)bytes
        : (index < at.left ? bytes[0] : 0) | (index + 2 < at.left ? bytes[1] << 8 : 0);
    IN_QUAD out[j + k] = (((four >> (4 * k)) & 15) ^ sign) - sign;
  }
}

template <int sign> FUNCTION void store_nibbles(GLOBAL unsigned char* base, Place at, const LOCAL int* in) {
  EACH_QUAD {
    const int index = AWAY(j);
    GLOBAL unsigned char* bytes = base + (at.first >> 1) + index / 2;
    int four = 0;
    IN_QUAD four |= (in[j + k] & 15) << (4 * k);
    if (at.wide) {
      *(GLOBAL unsigned short*)bytes = (unsigned short)four;
    } else {
      if (index < at.left) bytes[0] = (unsigned char)four;
      if (index + 2 < at.left) bytes[1] = (unsigned char)(four >> 8);
    }
  }
}

template <class T> FUNCTION T larger(T a, T b) { return a < b ? b : a; }
template <class T> FUNCTION T smaller(T a, T b) { return a > b ? b : a; }

FUNCTION int block_max(const LOCAL int* x) {
  int best = x[0];
  EACH best = larger(best, x[j]);
  ACROSS_LANES best = larger(best, exchange(best, lanes));
  return best;
}

FUNCTION int block_min(const LOCAL int* x) {
  int best = x[0];
  EACH best = smaller(best, x[j]);
  ACROSS_LANES best = smaller(best, exchange(best, lanes));
  return best;
}

// `table` has a column for each tensor. `piece` counts chunks from the start of this tensor.
#define CELL(row) table[(row) * tensors + tensor]
FUNCTION i64 chunks_of(i64 size) { return (size + CHUNK - 1) / CHUNK; }

// A chunk of `stop` elements. The `wide` form is for whole, aligned blocks, and has no masks.
template <bool wide> FUNCTION void run_blocks(
    $parameters,
    int stop, unsigned key, int lane, const GLOBAL real* scalars, LOCAL real* totals) {
$uniforms
  _Pragma("unroll 1") for (int first = 0; first < stop; first += BLOCK) {
    const int block = first / BLOCK;
    const int count = wide ? BLOCK : smaller(stop - first, BLOCK);
    const Place at = {first + lane * 4, count - lane * 4, wide};
$body
  }
}

FUNCTION void run_chunk(
    $parameters,
    const GLOBAL i64* table, i64 tensors, i64 tensor, i64 piece, int lane,
    const GLOBAL real* all_scalars, GLOBAL real* all_totals) {
  const i64 size = CELL($size_row);
  const int stop = int(smaller<i64>(size - piece * CHUNK, CHUNK));
  const GLOBAL real* scalars = all_scalars + CELL($scalars_row) * ($scalar_count + 1);
  const unsigned key = unsigned(CELL($key_row) + piece * (CHUNK / BLOCK));
  // Worked out here, it holds one register through the loops in place of several.
  const int chunk = int(CELL($end_row) - chunks_of(size) + piece);
  real totals[$total_count + 1] = {};
  if (scalars[$scalar_count] != 0) {  // Zero cancels the call.
    // A chunk takes one form or the other. One after the other, they would need more registers.
    if (stop % BLOCK == 0 && $aligned) {
      run_blocks<true>($chunk_starts, stop, key, lane, scalars, totals);
    } else {
      run_blocks<false>($chunk_starts, stop, key, lane, scalars, totals);
    }
  }
  _Pragma("unroll") for (int n = 0; n != $total_count; ++n) {
    ACROSS_LANES totals[n] += exchange(totals[n], lanes);
    if (lane == 0) all_totals[i64(chunk) * $total_count + n] = totals[n];
  }
}
