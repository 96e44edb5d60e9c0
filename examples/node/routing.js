// Which shard holds an id: ROUTING and PLACEMENT in table.proto.

const unsigned = (x) => BigInt.asUintN(64, x);

function mix(x) {
  x = unsigned((x ^ (x >> 30n)) * 0xbf58476d1ce4e5b9n);
  x = unsigned((x ^ (x >> 27n)) * 0x94d049bb133111ebn);
  return x ^ (x >> 31n);
}

/** The place of an id, a BigInt, among so many shards. */
export function shardOf(id, shards) {
  const n = BigInt(shards);
  const bits = unsigned(id);
  return Number(((bits % n) + (mix(bits / n) % n)) % n);
}

/**
 * Split bags of ids among the shards that hold their table. Each shard that owns any id gets a
 * part with every bag, so that all parts' results have one shape.
 */
export function split(bags, holders) {
  const parts = holders.map((shard) => ({ shard, ids: [], offsets: [0] }));
  for (const bag of bags) {
    for (const id of bag) parts[shardOf(BigInt(id), holders.length)].ids.push(BigInt(id));
    for (const part of parts) part.offsets.push(part.ids.length);
  }
  return parts.filter((part) => part.ids.length > 0);
}
