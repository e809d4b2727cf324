
// One launch serves every tensor, whichever of the kernels above it takes.
extern "C" __global__ void __launch_bounds__(32 * WARPS_PER_BLOCK, $resident - FEWER_RESIDENT)
$name(const IN_PLACE Arguments arguments) {
  const i64 chunk = warp_chunk();
  const int lane = threadIdx.x % 32;
  const bool should_step = read_scalar(arguments.words[SHOULD_STEP], 0, 0) != 0;
  double* const steps = (double*)arguments.words[OPTIMIZER_COUNTER];
  if (steps && should_step && chunk == 0 && lane == 0) *steps += 1;

  Tensor tensor(arguments, 0);
  const i64* ends = tensor.table + END_CHUNK * tensor.tensors;
  if (chunk >= ends[tensor.tensors - 1]) return;
  for (int last = tensor.tensors - 1; tensor.index < last;) {
    const int middle = (tensor.index + last) / 2;
    if (ends[middle] > chunk) last = middle; else tensor.index = middle + 1;
  }
  const i64 piece = tensor.piece(chunk);
  if (!should_step || arguments.words[tensor[PRESENT]] == 0) {
    for (int n = 0; piece == 0 && lane == 0 && n != tensor[TOTALS]; ++n) ((double*)tensor[SUMS])[n] = 0;
    return;
  }
  switch (tensor[KERNEL]) {
$cases
  }
}
