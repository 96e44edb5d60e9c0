// Rows to or from their positions. Settings: Word, an integer type of the elements' size.

extern "C" __global__ void gather(Word* packed, const Word* rows, const i64* positions, i64 count,
                                  i64 dim) {
  const i64 entry = team_item();
  if (entry >= count) return;
  const Word* row = rows + positions[entry] * dim;
  EACH_PACK(column, dim) store(packed + entry * dim + column, load(row + column));
}

extern "C" __global__ void scatter(const Word* packed, Word* rows, const i64* positions, i64 count,
                                   i64 dim) {
  const i64 entry = team_item();
  if (entry >= count) return;
  Word* row = rows + positions[entry] * dim;
  EACH_PACK(column, dim) store(row + column, load(packed + entry * dim + column));
}
