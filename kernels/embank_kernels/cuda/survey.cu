// The extremes of the ids, and the shortest bag. Each team writes its findings straight to the
// host, which takes the minimum of each field: that is why the highest id is complemented.

struct Findings { i64 lowest, not_highest, shortest, first_offset, last_offset; };

extern "C" __global__ void survey(Findings* findings, i64 teams, const i64* ids, i64 count,
                                  const i64* offsets, i64 bags) {
  const i64 team = team_item(), most = 0x7FFFFFFFFFFFFFFF;
  if (team >= teams) return;
  const i64 first = team * blockDim.x + threadIdx.x, step = teams * blockDim.x;
  i64 lowest = most, not_highest = most, shortest = most;
#pragma unroll 8
  for (i64 entry = first; entry < count; entry += step) {
    lowest = smaller(lowest, ids[entry]);
    not_highest = smaller(not_highest, ~ids[entry]);
  }
  for (i64 bag = first; bag < bags; bag += step) {
    const i64 start = offsets[bag], stop = offsets[bag + 1];
    const i64 size = stop < start ? -1 : i64(u64(stop) - u64(start));
    shortest = smaller(shortest, size);
  }
  const auto least = [](i64 value) { return team_reduce<i64, smaller<i64>>(value); };
  const Findings found = {least(lowest), least(not_highest), least(shortest), offsets[0],
                          offsets[bags]};
  if (threadIdx.x == 0) findings[team] = found;
}
