  const int stop = int(smaller<i64>(tensor[SIZE] - piece * CHUNK, CHUNK));
  const unsigned key = unsigned(tensor[KEY] + piece * (CHUNK / BLOCK));
$pointers$origin
  real totals[$total_count + 1] = {};
  run_blocks($chunk_starts, stop, $aligned, key, lane, scalars, totals);
  finish_chunk<$total_count>(arguments, tensor.index, totals, lane);
