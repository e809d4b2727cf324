
// Metal takes buffers, not addresses, so there is a launch for each tensor. A warp takes one chunk.
using namespace $namespace;
enum : int { CHUNK = $chunk };
#define CELL(row) table[(row) * tensors + tensor]

kernel void $name(
    $parameters,
    const device i64* table, constant i64& tensors, constant i64& tensor,
    const device real* all_scalars, device real* all_totals,
    unsigned position [[thread_position_in_grid]], unsigned lane [[thread_index_in_simdgroup]]) {
  const i64 size = CELL($size_row), chunks = (size + CHUNK - 1) / CHUNK, piece = position / 32;
  if (piece >= chunks) return;
  const int stop = int(smaller<i64>(size - piece * CHUNK, CHUNK));
  const unsigned key = unsigned(CELL($key_row) + piece * (CHUNK / BLOCK));$origin
  real scalars[$scalar_count + 1], totals[$total_count + 1] = {};
  for (int n = 0; n != $scalar_count; ++n) scalars[n] = all_scalars[CELL($scalars_row) * $scalar_count + n];
  run_blocks($chunk_starts, stop, $aligned, key, int(lane), scalars, totals);
  for (int n = 0; n != $total_count; ++n) {
    ACROSS_LANES totals[n] += exchange(totals[n], lanes);
    if (lane == 0) all_totals[(CELL($end_row) - chunks + piece) * $total_count + n] = totals[n];
  }
}
