// The sparse update: a team sums a row's gradient and runs the rendered rule on the row.
// Settings: WIDE, for rows with more than one pack a thread, whose sums wait in `staged`.

extern "C" __global__ void update(Gradient gradient, const i64* positions, Real* staged,
                                  u64* skipped, Arguments arguments) {
  const i64 group = team_item();
  if (group >= gradient.groups) return;
  const i64 position = positions[group];
  if (position < 0) return;
  Pack<Real> held = {};
  EACH_PACK(column, gradient.dim) {
    held = gradient.of_group(group, column);
    if (!WIDE) break;
    store(staged + group * gradient.dim + column, held);
  }
  const auto summed = [&](i64 column) {
    return WIDE ? load(staged + group * gradient.dim + column) : held;
  };
  if (!apply(arguments, position, gradient.dim, summed) && threadIdx.x == 0)
    atomicAdd(skipped, u64(1));
}
