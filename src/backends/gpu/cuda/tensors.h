// One tensor's column of the table, which is in device memory or else among the arguments.
struct Tensor {
  const i64* table;
  int tensors, index;
  __device__ Tensor(const Arguments& arguments, int index) : index(index) {
    const i64 where = arguments.words[TABLE];
    table = where < CAPACITY ? arguments.words + where : (const i64*)where;
    tensors = int(arguments.words[TENSORS]);
  }
  __device__ i64 operator[](int row) const { return table[row * tensors + index]; }
  __device__ i64 chunks() const { return ((*this)[SIZE] + CHUNK - 1) / CHUNK; }
  // The index of a chunk within this tensor, from its index within the launch.
  __device__ i64 piece(i64 chunk) const { return chunk - ((*this)[END_CHUNK] - chunks()); }
};

FUNCTION i64 warp_chunk() { return i64(blockIdx.x) * (WARPS_PER_BLOCK) + threadIdx.x / 32; }

// A cell too small to be an address is the index of the argument that holds one.
FUNCTION i64 address_in(const Arguments& arguments, i64 cell) {
  return cell < CAPACITY ? arguments.words[cell] : cell;
}

// Each warp increments a counter when it is done. A tensor's last adds up the chunks' totals, always
// in the same order, and advances the step count, which all the others have read by then. It leaves
// the workspace at zero, so a chunk whose totals are zero, as a step's usually are, writes nothing.
template <int COUNT, class Real>
FUNCTION void finish_chunk(const Arguments& arguments, int index, const Real* totals, int lane) {
  const Tensor tensor(arguments, index);
  double* const advanced = (double*)tensor[ADVANCED];
  if (COUNT == 0 && !advanced) return;
  unsigned long long* const tickets = (unsigned long long*)tensor[WORKSPACE];
  volatile double* const partials = (volatile double*)(tickets + 1);
  double sums[COUNT + 1];
  bool has_totals = false;
  _Pragma("unroll") for (int n = 0; n != COUNT; ++n) has_totals |= totals[n] != 0;
  has_totals = !all_lanes(!has_totals);
  if (has_totals) {
    _Pragma("unroll") for (int n = 0; n != COUNT; ++n) {
      const double sum = warp_sum(totals[n]);
      if (lane == 0) partials[tensor.piece(warp_chunk()) * COUNT + n] = sum;
    }
    __threadfence();
  }
  // The low half counts the finished chunks, and the high half those that wrote totals.
  const unsigned long long ticket = 1 + ((unsigned long long)has_totals << 32);
  const unsigned long long taken = from_first_lane(lane == 0 ? atomicAdd(tickets, ticket) + ticket : 0);
  if (unsigned(taken) != tensor.chunks()) return;

  _Pragma("unroll") for (int n = 0; n != COUNT; ++n) sums[n] = 0;
  if (taken >> 32) {
    __threadfence();
    const i64 end = tensor.chunks() * COUNT;
    _Pragma("unroll 4") for (i64 at = lane * COUNT; at < end; at += 32 * COUNT) {
      _Pragma("unroll") for (int n = 0; n != COUNT; ++n) sums[n] += partials[at + n];
    }
    for (i64 at = lane * COUNT; at < end; at += 32 * COUNT) {
      _Pragma("unroll") for (int n = 0; n != COUNT; ++n) partials[at + n] = 0;
    }
    _Pragma("unroll") for (int n = 0; n != COUNT; ++n) sums[n] = warp_sum(sums[n]);
  }
  if (lane != 0) return;
  *tickets = 0;
  if (advanced) *advanced += 1;
  _Pragma("unroll") for (int n = 0; n != COUNT; ++n) {
    ((double*)tensor[SUMS])[n] = sums[n];
    if (n == COUNT - 1 && sums[n] != 0) set_nonfinite_flag(arguments.words[NONFINITE_FLAG]);
  }
}
