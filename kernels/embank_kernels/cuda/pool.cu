// A team pools a bag of one table. Settings: those of pool.cuh, and Result.

// Checking costs these kernels nothing, so they take bags that nobody has checked.
struct Bags {
  const Stored* rows;
  i64 row_count;
  const Stored* spare;  // A negative position `p` stands for row `~p` of these.
  i64 spare_count, dim;
  const i64* positions;
  i64 entries;
  const i64* offsets;  // Null for bags of one size.
  i64 offset_count;    // The last bag may lack its end.
  i64 count;
  i64 padding;  // A position in `rows` to pass over, or -1.
  int* fault;   // Set if a position or an offset is wrong. May be null.

  __device__ void refuse() const {
    if (fault) *fault = 1;
  }

  __device__ Bag find(i64 bag) const {
    i64 start, stop;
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
    return {start, stop};
  }
};

struct RowsByPosition {
  const Bags& bags;
  i64 dim;
  const i64* entries;
  bool wrong;

  __device__ const Stored* find(i64 position) {
    const bool stored = u64(position) < u64(bags.row_count);
    const bool spare = u64(~position) < u64(bags.spare_count);
    wrong |= !stored && !spare;
    if (spare) return bags.spare + ~position * stored_width(dim);
    return stored && position != bags.padding ? bags.rows + position * stored_width(dim) : nullptr;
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
  RowsByPosition rows = {bags, bags.dim, bags.positions, false};
  EACH_PACK(column, bags.dim) {
    const Pack<Real> total = bag_sum(rows, bags.find(bag), column, weights, mean != 0);
    store_result(out + bag * bags.dim + column, total);
  }
  if (rows.wrong) bags.refuse();
}

// `winners` may be null.
extern "C" __global__ void pool_max(Bags bags, Result* out, int* winners) {
  const i64 bag = team_item();
  if (bag >= bags.count) return;
  RowsByPosition rows = {bags, bags.dim, bags.positions, false};
  EACH_PACK(column, bags.dim) {
    Pack<int> winner;
    store_result(out + bag * bags.dim + column, bag_max(rows, bags.find(bag), column, winner));
    if (winners) store(winners + bag * bags.dim + column, winner);
  }
  if (rows.wrong) bags.refuse();
}
