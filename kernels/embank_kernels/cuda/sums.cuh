// A row's gradient, summed from its entries without atomics. Settings: Real, FAN_IN_BITS.
//
// No thread adds more than FAN_IN = 2 ** FAN_IN_BITS numbers. A larger group is cut, from its start,
// into runs of FAN_IN, whose sums an earlier launch leaves in `partials`; if there are more than
// FAN_IN of those, they are cut in turn. So the order of additions follows from the group's size
// alone, whatever else is in the push.
//
// At the level where a run spans `span` entries, only groups larger than `span` have runs. So in
// each aligned window of `span` entries, at most one group starts its first run and at most one
// starts a later run. Two places a window hold them all, and no scan is needed to hand them out.

constexpr int AHEAD = 4;
constexpr int EVERY_ENTRY = -2;

template <class Addend> __device__ inline Pack<Real> sum_in_order(int count, Addend addend) {
  Pack<Real> total = {};
  int done = 0;
  for (; done + AHEAD <= count; done += AHEAD) {
    Pack<Real> next[AHEAD];
#pragma unroll
    for (int n = 0; n < AHEAD; ++n) next[n] = addend(done + n);
#pragma unroll
    for (int n = 0; n < AHEAD; ++n) EACH_ELEMENT(i) total.at[i] += next[n].at[i];
  }
#pragma unroll 1
  for (; done < count; ++done) {
    const Pack<Real> next = addend(done);
    EACH_ELEMENT(i) total.at[i] += next.at[i];
  }
  return total;
}

struct Gradient {
  const i64 *starts, *entries, *bags;
  const Real *values, *weights;  // `weights` and `winners` may be null.
  const int* winners;
  Real* partials;
  i64 groups, entry_count, dim;
  i64 origin;  // `starts` counts from here, since in a batch it runs over all the spans.

  __device__ i64 start_of(i64 group) const { return starts[group] - origin; }

  // Entries `start` to `stop`: a whole group, or one of its runs of 2 ** `bits` entries.
  __device__ Pack<Real> sum(i64 group_start, i64 start, i64 stop, int bits, i64 column) const {
    if (bits == FAN_IN_BITS) {
      if (weights || winners)
        return sum_in_order(stop - start, [&](int n) { return share(start + n, column); });
      return sum_in_order(stop - start,
                          [&](int n) { return load(values + bags[start + n] * dim + column); });
    }
    const int below = bits - FAN_IN_BITS;
    const Real* sums = level(below) + column;
    return sum_in_order(((stop - start - 1) >> below) + 1, [&](int n) {
      const i64 run = start + (i64(n) << below);
      return load(sums + (2 * (run >> below) + (run == group_start)) * dim);
    });
  }

  __device__ Pack<Real> of_group(i64 group, i64 column) const {
    const i64 start = start_of(group), stop = start_of(group + 1);
    int bits = FAN_IN_BITS;
    while (stop - start > i64(1) << bits) bits += FAN_IN_BITS;
    return sum(start, start, stop, bits, column);
  }

  __device__ i64 places(int bits) const { return 2 * (((entry_count - 1) >> bits) + 1); }

  __device__ Real* level(int bits) const {
    Real* sums = partials;
    for (int below = FAN_IN_BITS; below < bits; below += FAN_IN_BITS) sums += places(below) * dim;
    return sums;
  }

  __device__ Pack<Real> share(i64 at, i64 column) const {
    const i64 entry = entries[at], index = bags[at] * dim + column;
    Pack<Real> part = load(values + index);
    if (weights) EACH_ELEMENT(i) part.at[i] *= weights[entry];
    if (winners) {
      // The winners of a batch lie end to end, so they are not aligned as packs.
      EACH_ELEMENT(i) {
        const int winner = winners[index + i];
        if (winner != entry && winner != EVERY_ENTRY) part.at[i] = 0;
      }
    }
    return part;
  }
};
