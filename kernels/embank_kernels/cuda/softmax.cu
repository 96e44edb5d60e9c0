// Softmax and its backward. A team takes one column of one group. Settings: Stored, Real.

struct Grouping {
  const i64 *offsets, *order;  // `order` may be null.
  i64 groups, width;
};

// The share of one thread.
struct Walk {
  const i64* order;
  i64 start, stop, width, column;

  __device__ Walk(const Grouping& grouping, i64 item) : order(grouping.order), width(grouping.width) {
    const i64 group = width == 1 ? item : item / width;
    column = item - group * width;
    start = grouping.offsets[group] + threadIdx.x;
    stop = grouping.offsets[group + 1];
  }

  template <class Visit> __device__ void each(Visit visit) const {
    for (i64 at = start; at < stop; at += blockDim.x)
      visit((order ? order[at] : at) * width + column);
  }
};

extern "C" __global__ void softmax(Grouping grouping, Stored* out, Real* log_sums,
                                   const Stored* values, i64 logarithm) {
  const i64 item = team_item();
  if (item >= grouping.groups * grouping.width) return;
  const Walk walk(grouping, item);

  Real peak = -infinity();
  walk.each([&](i64 at) { peak = larger(widen(values[at]), peak); });
  peak = team_reduce<Real, larger<Real>>(peak);
  // Not shifting a group of minus infinities makes its log-sum-exp minus infinity, not NaN.
  const Real shift = peak > -infinity() ? peak : 0;

  Real total = 0;
  walk.each([&](i64 at) { total += exp(widen(values[at]) - shift); });
  total = team_sum(total);
  const Real log_total = log(total), scale = 1 / total;
  if (threadIdx.x == 0) log_sums[item] = log_total + shift;

  walk.each([&](i64 at) {
    const Real shifted = widen(values[at]) - shift;
    narrow(out[at], logarithm ? shifted - log_total : exp(shifted) * scale);
  });
}

extern "C" __global__ void softmax_backward(Grouping grouping, Stored* out, const Stored* ys,
                                            const Stored* dys, i64 logarithm) {
  const i64 item = team_item();
  if (item >= grouping.groups * grouping.width) return;
  const Walk walk(grouping, item);

  Real total = 0;
  walk.each([&](i64 at) { total += logarithm ? widen(dys[at]) : widen(dys[at]) * widen(ys[at]); });
  total = team_sum(total);

  walk.each([&](i64 at) {
    const Real y = widen(ys[at]), dy = widen(dys[at]);
    narrow(out[at], logarithm ? dy - exp(y) * total : y * (dy - total));
  });
}
