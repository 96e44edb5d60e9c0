// One launch for many tables. Their items, such as bags or rows, are numbered end to end, and a
// team searches for the span that has its own. All threads of a team find the same, so a team
// leaves a kernel whole or not at all, though the teams of a warp may work on different tables.

// The last of `count` ascending numbers that is at most `value`. The first must be.
__device__ inline i64 last_at_most(const i64* numbers, i64 count, i64 value) {
  i64 found = 0;
  for (i64 beyond = count; beyond - found > 1;) {
    const i64 middle = (found + beyond) / 2;
    (numbers[middle] <= value ? found : beyond) = middle;
  }
  return found;
}

struct Batch {
  const i64* first_items;  // `spans + 1` running totals, which need not start at 0.
  i64 spans;

  // This team's span, and its item within that span. Returns false if it has none.
  __device__ bool find(i64& span, i64& item) const {
    item = first_items[0] + team_item();
    if (item >= first_items[spans]) return false;
    span = last_at_most(first_items, spans, item);
    item -= first_items[span];
    return true;
  }
};
