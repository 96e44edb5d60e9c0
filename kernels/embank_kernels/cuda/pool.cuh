// One pack of a bag's sum or maximum. Settings: Stored, the rows' type; Real, their compute type.
//
// A `Rows` gives `dim`; `entries`, which has a number for each entry; and `find(number)`, which
// gives the row that it stands for, or null to pass over it.

constexpr int AHEAD = 8;  // Rows in flight for each thread: the time goes on waiting for them.
constexpr int NO_ENTRY = -1;

struct Bag {
  i64 start, stop;
};

// Calls visit(entry, columns) for the bag's rows, in order.
template <class Rows, class Visit>
__device__ inline void walk(Rows& rows, Bag bag, i64 column, Visit visit) {
  for (i64 entry = bag.start; entry < bag.stop; entry += AHEAD) {
    i64 number[AHEAD];
    bool present[AHEAD];
    Columns<Stored> row[AHEAD] = {};
#pragma unroll
    for (int n = 0; n < AHEAD; ++n) number[n] = entry + n < bag.stop ? rows.entries[entry + n] : 0;
#pragma unroll
    for (int n = 0; n < AHEAD; ++n) {
      const Stored* from = entry + n < bag.stop ? rows.find(number[n]) : nullptr;
      present[n] = from != nullptr;
      if (present[n]) row[n] = columns_of(from, column, rows.dim);
    }
#pragma unroll
    for (int n = 0; n < AHEAD; ++n)
      if (present[n]) visit(entry + n, row[n]);
  }
}

// `weights` may be null.
template <class Rows>
__device__ inline Pack<Real> bag_sum(Rows& rows, Bag bag, i64 column, const Real* weights,
                                     bool mean) {
  Pack<Real> total = {};
  i64 size = 0;
  walk(rows, bag, column, [&](i64 entry, const Columns<Stored>& row) {
    const Real weight = weights ? weights[entry] : 1;
    EACH_ELEMENT(i) total.at[i] += row[i] * weight;
    ++size;
  });
  if (mean && size) EACH_ELEMENT(i) total.at[i] /= Real(size);
  return total;
}

template <class Rows>
__device__ inline Pack<Real> bag_max(Rows& rows, Bag bag, i64 column, Pack<int>& winner) {
  Pack<Real> best = {};
  EACH_ELEMENT(i) winner.at[i] = NO_ENTRY;
  walk(rows, bag, column, [&](i64 entry, const Columns<Stored>& row) {
    EACH_ELEMENT(i) {
      const Real value = row[i];
      if (winner.at[i] == NO_ENTRY || value > best.at[i]) {
        best.at[i] = value;
        winner.at[i] = int(entry);
      }
    }
  });
  return best;
}
