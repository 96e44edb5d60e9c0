// The sparse update: a team sums a row's gradient and runs the rendered rule on the row.
// Settings: WIDE, for rows with more than one pack a thread, whose sums wait in `staged`.

struct Target {
  const i64* positions;
  Real* staged;
  u64* skipped;
};

__device__ inline void update_row(const Gradient& gradient, i64 group, const Target& target,
                                  const Arguments& arguments) {
  const i64 position = target.positions[group];
  if (position < 0) return;
  Pack<Real> held = {};
  EACH_PACK(column, gradient.dim) {
    held = gradient.of_group(group, column);
    if (!WIDE) break;
    store(target.staged + group * gradient.dim + column, held);
  }
  const auto summed = [&](i64 column) {
    return WIDE ? load(target.staged + group * gradient.dim + column) : held;
  };
  if (!apply(arguments, position, gradient.dim, summed) && threadIdx.x == 0)
    atomicAdd(target.skipped, u64(1));
}

extern "C" __global__ void update(Gradient gradient, Target target, Arguments arguments) {
  const i64 group = team_item();
  if (group < gradient.groups) update_row(gradient, group, target, arguments);
}

// The same for many tables, which may differ in width if their teams are of one size.
extern "C" __global__ void update_spans(Batch batch, const Gradient* gradients,
                                        const Target* targets, const Arguments* arguments) {
  i64 span, group;
  if (!batch.find(span, group)) return;
  // Copies, or the compiler would read each field again after every store to a row.
  const Gradient gradient = gradients[span];
  const Target target = targets[span];
  const Arguments given = arguments[span];
  update_row(gradient, group, target, given);
}
