// Consecutive rows scored against many queries. Settings: Stored, Real, GROUP, IS_COSINE, IS_L2.
// A thread takes one row and GROUP queries, which its whole warp reads at once. It sums the columns
// in order, with the operations of cpu/scoring.py, so a score depends on its row and query alone.

__device__ inline Real squares_of(const Stored* row, i64 dim, Real factor) {
  Real total = 0;
  for (i64 column = 0; column < dim; column += VECTOR) {
    const Columns<Stored> values = columns_of(row, column, dim);
    EACH_ELEMENT(i) total = fma(values[i] * factor, values[i] * factor, total);
  }
  return total;
}

// A power of two that keeps a row's squares from overflowing or vanishing.
__device__ inline float factor_for(float squares) {
  return squares > 0x1p80f ? 0x1p-80f : squares < 0x1p-80f ? 0x1p95f : 1;
}
__device__ inline double factor_for(double squares) {
  return squares > 0x1p800 ? 0x1p-700 : squares < 0x1p-800 ? 0x1p700 : 1;
}

// Appends the pairs that reach their floor. `count` passes `most` if the arrays were too short.
extern "C" __global__ void score(const Stored* rows, i64 dim, i64 start, i64 stop,
                                 const Real* vectors, const Real* norms, const Real* floors,
                                 i64 queries, i64* found_queries, i64* found_positions,
                                 Real* found_merits, u64* count, i64 most) {
  const i64 position = start + team_item();
  if (position >= stop) return;
  const Stored* row = rows + position * stored_width(dim);
  Real factor = 1, length = 1;
  if (IS_COSINE) {
    Real squares = squares_of(row, dim, 1);
    factor = factor_for(squares);
    if (factor != 1) squares = squares_of(row, dim, factor);
    if (squares > 0) length = sqrt(squares);
  }
  for (i64 first = i64(blockIdx.y) * GROUP; first < queries; first += i64(gridDim.y) * GROUP) {
    Real totals[GROUP] = {};
    for (i64 column = 0; column < dim; column += VECTOR) {
      const Columns<Stored> values = columns_of(row, column, dim);
#pragma unroll
      for (int n = 0; n < GROUP; ++n) {
        const Pack<Real> query = load(vectors + smaller(first + n, queries - 1) * dim + column);
        EACH_ELEMENT(i) {
          const Real a = IS_COSINE ? values[i] * factor : values[i];
          const Real b = query.at[i];
          totals[n] = IS_L2 ? fma(a - b, a - b, totals[n]) : fma(a, b, totals[n]);
        }
      }
    }
#pragma unroll
    for (int n = 0; n < GROUP; ++n) {
      const i64 query = first + n;
      if (query >= queries) break;
      Real merit = IS_L2 ? -totals[n] : totals[n];
      if (IS_COSINE) merit = larger(smaller(merit / (length * norms[query]), Real(1)), Real(-1));
      if (merit < floors[query]) continue;
      const i64 place = atomicAdd(count, u64(1));
      if (place >= most) return;
      found_queries[place] = query;
      found_positions[place] = position;
      found_merits[place] = merit;
    }
  }
}
