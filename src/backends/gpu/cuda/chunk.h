namespace $namespace {
FUNCTION void run_chunk(const Arguments& arguments, const Tensor& tensor, i64 piece, int lane) {
  const i64* row = arguments.words + tensor[SCALARS];
  const double* counter = (const double*)tensor[COUNTER];
  const i64 offset = tensor[POSITION] * row[$input_count];
$scalar_program
  const real scalars[$scalar_count + 1] = {$scalar_results};
$work}
}  // namespace $namespace
