// The lookup of many tables: a team copies a row or pools a bag.
// Settings: those of pool.cuh, and the span kinds ROWS and SUM. Any other kind is a maximum.

// Entries are numbered from the start of the span, except in `offsets`.
struct Span {
  const i64* addresses;  // Of each entry's row.
  const i64* offsets;
  const Real* weights;  // May be null.
  char* block;
  int* winners;
  i64 kind, dim;
};

struct RowsByAddress {
  i64 dim;
  const i64* entries;

  __device__ const Stored* find(i64 address) const {
    return reinterpret_cast<const Stored*>(address);
  }
};

extern "C" __global__ void read_spans(Batch batch, const Span* spans) {
  i64 number, item;
  if (!batch.find(number, item)) return;
  const Span span = spans[number];
  const RowsByAddress rows = {span.dim, span.addresses};
  if (span.kind == ROWS) {
    const Stored* row = rows.find(span.addresses[item]);
    const i64 width = stored_width(span.dim);
    Stored* out = reinterpret_cast<Stored*>(span.block) + item * width;
    EACH_PACK(column, width) store(out + column, load(row + column));
    return;
  }
  const i64 origin = span.offsets[0];
  const Bag bag = {span.offsets[item] - origin, span.offsets[item + 1] - origin};
  Real* out = reinterpret_cast<Real*>(span.block) + item * span.dim;
  EACH_PACK(column, span.dim) {
    if (span.kind == SUM) {
      store(out + column, bag_sum(rows, bag, column, span.weights, false));
    } else {
      Pack<int> winner;
      store(out + column, bag_max(rows, bag, column, winner));
      // The winners of a batch lie end to end, so they are not aligned as packs.
      EACH_ELEMENT(i) span.winners[item * span.dim + column + i] = winner.at[i];
    }
  }
}
