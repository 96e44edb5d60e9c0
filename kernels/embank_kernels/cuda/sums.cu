// The kernels over `Gradient`.

// Fills one place of a level of `partials`, if any run belongs there.
__device__ inline void sum_run(const Gradient& gradient, i64 place, int bits) {
  const i64 span = i64(1) << bits, window = place / 2 * span;
  // A group that starts its first run here reaches the window's end; any other came from before.
  const bool first_run = place % 2;
  const i64 inside = first_run ? window + span - 1 : window;
  const i64 group = last_at_most(gradient.starts, gradient.groups, gradient.origin + inside);
  const i64 start = gradient.start_of(group), stop = gradient.start_of(group + 1);
  const i64 run = window + ((start - window) & (span - 1));
  if (stop - start <= span || run < start || run >= stop || (run == start) != first_run) return;
  Real* out = gradient.level(bits) + place * gradient.dim;
  EACH_PACK(column, gradient.dim) {
    store(out + column, gradient.sum(start, run, smaller(run + span, stop), bits, column));
  }
}

// One level of `partials`. A team takes a place.
extern "C" __global__ void sum_runs(Gradient gradient, i64 bits) {
  const i64 place = team_item();
  if (place < gradient.places(bits)) sum_run(gradient, place, bits);
}

// The same for many tables.
extern "C" __global__ void sum_runs_of_spans(Batch batch, const Gradient* gradients, i64 bits) {
  i64 span, place;
  if (!batch.find(span, place)) return;
  const Gradient gradient = gradients[span];
  sum_run(gradient, place, bits);
}

extern "C" __global__ void sum_rows(Gradient gradient, Real* out) {
  const i64 group = team_item();
  if (group >= gradient.groups) return;
  EACH_PACK(column, gradient.dim) {
    store(out + group * gradient.dim + column, gradient.of_group(group, column));
  }
}
