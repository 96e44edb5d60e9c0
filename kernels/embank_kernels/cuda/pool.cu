// A team pools a bag. Settings: Stored, the rows' type; Real, their compute type; Result.

constexpr int AHEAD = 8;  // Rows in flight for each thread: the time goes on waiting for them.
constexpr int NO_ENTRY = -1;

// Checking costs these kernels nothing, so they take bags that nobody has checked.
struct Bags {
  const Stored* rows;
  i64 row_count, dim;
  const i64* positions;
  i64 entries;
  const i64* offsets;  // Null for bags of one size.
  i64 offset_count;    // The last bag may lack its end.
  i64 count;
  i64 padding;  // A position to pass over, or -1.
  int* fault;   // Set if a position or an offset is wrong. May be null.

  __device__ void refuse() const {
    if (fault) *fault = 1;
  }

  __device__ void find(i64 bag, i64& start, i64& stop) const {
    if (offsets) {
      start = offsets[bag];
      stop = bag + 1 < offset_count ? offsets[bag + 1] : entries;
    } else {
      start = bag * (entries / count);
      stop = start + entries / count;
    }
    if ((bag == 0 && start != 0) || (bag == count - 1 && stop != entries)) refuse();
    if (start < 0 || stop < start || stop > entries) {
      refuse();
      start = stop = 0;
    }
  }

  // Calls visit(entry, pack) for the bag's rows, in order.
  template <class Visit> __device__ void walk(i64 bag, i64 column, Visit visit) const {
    i64 start, stop;
    find(bag, start, stop);
    bool wrong = false;
    for (i64 entry = start; entry < stop; entry += AHEAD) {
      i64 position[AHEAD];
      bool present[AHEAD];
      Pack<Stored> row[AHEAD] = {};
#pragma unroll
      for (int n = 0; n < AHEAD; ++n) position[n] = entry + n < stop ? positions[entry + n] : -1;
#pragma unroll
      for (int n = 0; n < AHEAD; ++n) {
        const bool inside = u64(position[n]) < u64(row_count);
        wrong |= !inside && entry + n < stop;
        present[n] = inside && position[n] != padding;
        if (present[n]) row[n] = load(rows + position[n] * dim + column);
      }
#pragma unroll
      for (int n = 0; n < AHEAD; ++n)
        if (present[n]) visit(entry + n, row[n]);
    }
    if (wrong) refuse();
  }
};

__device__ inline void store_result(Result* to, const Pack<Real>& pooled) {
  Pack<Result> result;
  EACH_ELEMENT(i) narrow(result.at[i], pooled.at[i]);
  store(to, result);
}

extern "C" __global__ void pool(Bags bags, Result* out, const Real* weights, i64 mean) {
  const i64 bag = team_item();
  if (bag >= bags.count) return;
  EACH_PACK(column, bags.dim) {
    Pack<Real> total = {};
    i64 size = 0;
    bags.walk(bag, column, [&](i64 entry, const Pack<Stored>& row) {
      const Real weight = weights ? weights[entry] : 1;
      EACH_ELEMENT(i) total.at[i] += widen(row.at[i]) * weight;
      ++size;
    });
    if (mean && size) EACH_ELEMENT(i) total.at[i] /= Real(size);
    store_result(out + bag * bags.dim + column, total);
  }
}

// `winners` may be null.
extern "C" __global__ void pool_max(Bags bags, Result* out, int* winners) {
  const i64 bag = team_item();
  if (bag >= bags.count) return;
  EACH_PACK(column, bags.dim) {
    Pack<Real> best = {};
    Pack<int> winner;
    EACH_ELEMENT(i) winner.at[i] = NO_ENTRY;
    bags.walk(bag, column, [&](i64 entry, const Pack<Stored>& row) {
      EACH_ELEMENT(i) {
        const Real value = widen(row.at[i]);
        if (winner.at[i] == NO_ENTRY || value > best.at[i]) {
          best.at[i] = value;
          winner.at[i] = int(entry);
        }
      }
    });
    store_result(out + bag * bags.dim + column, best);
    if (winners) store(winners + bag * bags.dim + column, winner);
  }
}
