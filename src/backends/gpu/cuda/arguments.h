// What a launch is given, and arithmetic on its scalars. arguments.py describes the layout.
enum : int { $constants };
struct Arguments { i64 words[CAPACITY]; };

// A scalar's word is a double, or else a signalling NaN whose payload says where the value is.
FUNCTION double read_scalar(i64 word, const double* counter, i64 tensor_offset) {
  const i64 payload = word & ((1ll << PAYLOAD_BITS) - 1), address = payload & ~3ll;
  if (word - payload != i64($boxed) || payload == 0) return as_double(word);
  switch (payload & 3) {
    case FLOAT_AT: return *(const float*)address;
    case DOUBLE_AT: return *(const double*)address;
    case TENSOR_SCALAR: return *(const double*)(address + tensor_offset);
    default: return *counter + 1;
  }
}

FUNCTION double modulo(double a, double b) { return a - b * floor(a / b); }

FUNCTION double warp_sum(double x) {
  ACROSS_LANES x += exchange(x, lanes);
  return x;
}

// The flag is in pinned host memory, where the host finds it without a copy.
FUNCTION void set_nonfinite_flag(i64 address) {
  if (address) *(volatile i64*)address = 1;
}
