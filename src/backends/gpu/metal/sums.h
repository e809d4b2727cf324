
// A launch for each tensor's tiles, and then one with `merges` to add up their parts.
using namespace $namespace;
#define CELL(row) table[(row) * tensors + tensor]

kernel void $name(
    $parameters,
    const device i64* table, constant i64& tensors, constant i64& tensor,
    const device real* all_scalars, device real* workspace, constant i64& warps, constant i64& merges,
    unsigned position [[thread_position_in_grid]], unsigned lane [[thread_index_in_simdgroup]]) {
  const i64 piece = position / 32;
  if (piece >= warps) return;
  real scalars[$scalar_count + 1];
  for (int n = 0; n != $scalar_count; ++n) scalars[n] = all_scalars[CELL($scalars_row) * $scalar_count + n];
$pointers
  if (merges) {
$merge
  } else {
$run_tile
  }
}
