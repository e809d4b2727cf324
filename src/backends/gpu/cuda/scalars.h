
// One warp evaluates a function of scalars. An input is three words: a scalar, and then a count
// and a stride if it stands for the sum of that many doubles.
FUNCTION double read_input(const i64* words, int lane) {
  if (words[1] == 0) return read_scalar(words[0], 0, 0);
  double sum = 0;
  for (i64 at = lane; at < words[1]; at += 32) sum += ((const double*)words[0])[at * words[2]];
  return warp_sum(sum);
}

extern "C" __global__ void $name(const IN_PLACE Arguments arguments) {
  if (threadIdx.x >= 32) return;
  const int lane = threadIdx.x;
  const i64* inputs = arguments.words + 2;
$scalar_program
  sync_lanes();  // A result may take the place of an input, so all must have been read.
  if (lane != 0) return;
  double* const results = (double*)arguments.words[0];
$stores
  if ($nonfinite != 0) set_nonfinite_flag(arguments.words[1]);
}
