// Buffers with an entry for each row, column or matrix. factored.py chooses the numbers in a Stack.
enum : int { $constants };
#define EACH_SLOT _Pragma("unroll") for (int k = 0; k < SLOTS; ++k)
struct Stack { i64 matrices, rows, columns; int across, down, bands, strips; };

// Reading. A warp divides once for its chunk, and then finds an element's entries by multiplying.

// Counts the rows or matrices that end between a chunk's start and one of its elements.
struct Ends { unsigned offset, reciprocal; };
FUNCTION Ends ends_of(i64 span, i64 passed) {
  const unsigned near = unsigned(smaller<i64>(span, REACH));  // A longer span ends once at most.
  const Ends ends = {near - unsigned(smaller<i64>(span - passed, near)), ((1u << 31) + near - 1) / near};
  return ends;
}
FUNCTION int ends_before(Ends ends, unsigned index) {
  return int((i64(index + ends.offset) * i64(ends.reciprocal)) >> 31);
}

// The entries of a chunk's first element. With `quads`, each quad lies in one row, and is aligned.
struct Origin { i64 row, column, matrix, columns; Ends rows, matrices; bool quads; };
FUNCTION Origin origin_of(Stack stack, i64 first, bool aligned) {
  const i64 row = first / stack.columns, matrix = row / stack.rows, area = stack.rows * stack.columns;
  const i64 column = first - row * stack.columns;
  const Origin origin = {
      row, matrix * stack.columns + column, matrix, stack.columns, ends_of(stack.columns, column),
      ends_of(area, first - matrix * area), aligned && stack.columns % 4 == 0};
  return origin;
}

template <int PER> FUNCTION i64 entry_of(Origin origin, unsigned index) {
  const int rows = ends_before(origin.rows, index), matrices = ends_before(origin.matrices, index);
  return PER == PER_ROW ? rows : PER == PER_MATRIX ? matrices : index - (rows - matrices) * origin.columns;
}

template <int PER_LANE, int PER, class T>
FUNCTION void load_entries(const GLOBAL T* base, Place at, Origin origin, LOCAL T* out) {
  if (at.wide && origin.quads) {
    EACH_QUAD {
      const GLOBAL T* entry = base + entry_of<PER>(origin, at.first + AWAY(j));
      if (PER == PER_COLUMN) {
        const Quad<T> four = *(const GLOBAL Quad<T>*)entry;
        IN_QUAD out[j + k] = four.item[k];
      } else {
        IN_QUAD out[j + k] = *entry;
      }
    }
  } else {
    EACH out[j] = AWAY(j) < at.left ? base[entry_of<PER>(origin, at.first + AWAY(j))] : 0;
  }
}

// Summing. A warp takes a tile: a band of columns, in a strip of rows, of one matrix or of several
// small ones. Its lanes lie `across` by `down` in each, and a lane has SLOTS columns of STEPS rows.

// A lane's matrix, and its first row and column there. Any of them may lie beyond the tensor.
struct Tile { i64 matrix, row, column; int band, strip, steps; };
FUNCTION Tile tile_of(Stack stack, unsigned warp, int lane) {
  const int band = warp % stack.bands, strip = warp / stack.bands % stack.strips;
  const int lanes = stack.across * stack.down;
  const i64 top = i64(strip) * stack.down * STEPS;
  const int rows = int(smaller<i64>(stack.rows - top, stack.down * STEPS));
  const Tile tile = {
      i64(warp / stack.bands / stack.strips) * (32 / lanes) + lane / lanes,
      top + lane % lanes / stack.across, i64(band) * stack.across * SLOTS + lane % stack.across,
      band, strip, (rows + stack.down - 1) / stack.down};
  return tile;
}

template <int BITS, int sign> FUNCTION int packed_code(const GLOBAL unsigned char* base, i64 index) {
  return unpack<BITS, sign>(base[index >> (BITS == 4 ? 1 : 2)], int(index & (8 / BITS - 1)));
}

// The sum over lanes whose numbers differ only in the bits from `low` up to just below `high`.
template <class T> FUNCTION T sum_lanes(T x, int low, int high) {
  ACROSS_LANES if (low <= lanes && lanes < high) x += exchange(x, lanes);
  return x;
}

template <class T> FUNCTION T sum_slots(const LOCAL T* x) {
  static_assert(SLOTS == 8, "");
  return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

// A lane's sums of its columns. Terms are first added eight at a time, which keeps errors small.
template <class T> struct Columns { T recent[SLOTS], sums[SLOTS]; };
template <class T> FUNCTION void add_row(LOCAL Columns<T>* columns, const LOCAL T* terms, Tile tile, int step) {
  EACH_SLOT columns->recent[k] += terms[k];
  if (step % 8 == 7 || step == tile.steps - 1) {
    EACH_SLOT {
      columns->sums[k] += columns->recent[k];
      columns->recent[k] = 0;
    }
  }
}

// The number of tiles that contribute to each entry of a buffer, and the number of its entries.
template <int PER> FUNCTION int parts_of(Stack stack) {
  return PER == PER_ROW ? stack.bands : PER == PER_COLUMN ? stack.strips : stack.bands * stack.strips;
}
template <int PER> FUNCTION i64 entries_of(Stack stack) {
  return stack.matrices * (PER == PER_ROW ? stack.rows : PER == PER_COLUMN ? stack.columns : 1);
}

// Stores a complete sum in the buffer, or a partial one in the workspace.
template <int PER, class T, class Real>
FUNCTION void put(GLOBAL T* buffer, GLOBAL Real* parts, Stack stack, int part, i64 entry, T sum) {
  if (parts_of<PER>(stack) == 1) buffer[entry] = sum;
  else parts[part * entries_of<PER>(stack) + entry] = sum;
}

template <class T, class Real>
FUNCTION void put_row(GLOBAL T* buffer, GLOBAL Real* parts, Stack stack, Tile tile, int lane, i64 line, bool exists, const LOCAL T* terms) {
  const T sum = sum_lanes(sum_slots(terms), 1, stack.across);
  if (exists && (lane & (stack.across - 1)) == 0) put<PER_ROW>(buffer, parts, stack, tile.band, line, sum);
}

template <class T, class Real>
FUNCTION void put_column(GLOBAL T* buffer, GLOBAL Real* parts, Stack stack, Tile tile, int lane, const LOCAL T* sums) {
  const bool leads = tile.matrix < stack.matrices && (lane & (stack.across * stack.down - 1)) < stack.across;
  EACH_SLOT {
    const T sum = sum_lanes(sums[k], stack.across, stack.across * stack.down);
    const i64 column = tile.column + k * stack.across;
    if (leads && column < stack.columns) put<PER_COLUMN>(buffer, parts, stack, tile.strip, tile.matrix * stack.columns + column, sum);
  }
}

template <class T, class Real>
FUNCTION void put_matrix(GLOBAL T* buffer, GLOBAL Real* parts, Stack stack, Tile tile, int lane, const LOCAL T* sums) {
  const T sum = sum_lanes(sum_slots(sums), 1, stack.across * stack.down);
  const bool leads = tile.matrix < stack.matrices && (lane & (stack.across * stack.down - 1)) == 0;
  if (leads) put<PER_MATRIX>(buffer, parts, stack, tile.strip * stack.bands + tile.band, tile.matrix, sum);
}

// In a later launch, adds up the parts in order: a lane for a row or column, a warp for a matrix.
template <int PER, class T, class Real>
FUNCTION void merge(GLOBAL T* buffer, const GLOBAL Real* parts, Stack stack, i64 warp, int lane) {
  const int count = parts_of<PER>(stack), lanes = PER == PER_MATRIX ? 32 : 1;
  const i64 entries = entries_of<PER>(stack), entry = PER == PER_MATRIX ? warp : 32 * warp + lane;
  if (count == 1 || entry >= entries) return;
  Widest sum = 0;
  for (int first = lane % lanes; first < count; first += SLOTS * lanes) {
    Real terms[SLOTS];
    EACH_SLOT terms[k] = first + k * lanes < count ? parts[(first + k * lanes) * entries + entry] : 0;
    sum += sum_slots(terms);
  }
  if (PER == PER_MATRIX) sum = sum_lanes(sum, 1, 32);
  if (lane % lanes == 0) buffer[entry] = T(sum);
}
