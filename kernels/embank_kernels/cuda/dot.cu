// Each row's product with its bag's query. Settings: Stored, Real.
// A team takes whole rows, and blockIdx.y shares out a bag's entries.
// A negative position `p` stands for row `~p` of `spare`.

extern "C" __global__ void dot(Real* out, const Stored* rows, const Stored* spare, i64 dim,
                               const i64* positions, const i64* offsets, i64 bags,
                               const Real* queries) {
  const i64 bag = team_item();
  if (bag >= bags) return;
  const i64 stop = offsets[bag + 1], width = stored_width(dim);
  for (i64 entry = offsets[bag] + blockIdx.y; entry < stop; entry += gridDim.y) {
    const i64 position = positions[entry];
    const Stored* row = position < 0 ? spare + ~position * width : rows + position * width;
    Real total = 0;
    for (i64 column = threadIdx.x * VECTOR; column < dim; column += blockDim.x * VECTOR) {
      const Columns<Stored> a = columns_of(row, column, dim);
      const Pack<Real> b = load(queries + bag * dim + column);
      EACH_ELEMENT(i) total += a[i] * b.at[i];
    }
    total = team_sum(total);
    if (threadIdx.x == 0) out[entry] = total;
  }
}
