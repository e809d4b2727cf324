
// Metal takes buffers, not addresses, so there is a launch for each tensor.
kernel void $name(
    $parameters,
    const device i64* table, constant i64& tensors, constant i64& tensor,
    const device real* scalars, device real* totals,
    unsigned position [[thread_position_in_grid]], unsigned lane [[thread_index_in_simdgroup]]) {
  const i64 piece = position / 32;
  if (piece >= chunks_of(CELL($size_row))) return;
  run_chunk($arguments, table, tensors, tensor, piece, int(lane), scalars, totals);
}
