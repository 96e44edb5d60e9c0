// The kernels over `Gradient`.

// One level of `partials`. A team takes a place, and finds out which run belongs there, if any.
extern "C" __global__ void sum_runs(Gradient gradient, i64 bits) {
  const i64 place = team_item(), span = i64(1) << bits, window = place / 2 * span;
  if (place >= gradient.places(bits)) return;
  // A group that starts its first run here reaches the window's end; any other came from before.
  const bool first_run = place % 2;
  const i64 inside = first_run ? window + span - 1 : window;
  i64 group = 0;
  for (i64 beyond = gradient.groups; beyond - group > 1;) {
    const i64 middle = (group + beyond) / 2;
    (gradient.starts[middle] <= inside ? group : beyond) = middle;
  }
  const i64 start = gradient.starts[group], stop = gradient.starts[group + 1];
  const i64 run = window + ((start - window) & (span - 1));
  if (stop - start <= span || run < start || run >= stop || (run == start) != first_run) return;
  Real* out = gradient.level(bits) + place * gradient.dim;
  EACH_PACK(column, gradient.dim) {
    store(out + column, gradient.sum(start, run, smaller(run + span, stop), bits, column));
  }
}

extern "C" __global__ void sum_rows(Gradient gradient, Real* out) {
  const i64 group = team_item();
  if (group >= gradient.groups) return;
  EACH_PACK(column, gradient.dim) {
    store(out + group * gradient.dim + column, gradient.of_group(group, column));
  }
}
