// A walk through the protocol, against running shards:
//
//   npm ci
//   node main.js HOST:PORT HOST:PORT
//
// It trains the table "node-example", and sends $EMBANK_TOKEN if that is set.

import { Cluster, sgd } from "./cluster.js";

const DIM = 256;

const addresses = process.argv.slice(2);
if (addresses.length === 0) {
  console.error("usage: node main.js HOST:PORT...");
  process.exit(2);
}
const cluster = await Cluster.connect(addresses, process.env.EMBANK_TOKEN);
const total = (name) => cluster.shards.reduce((sum, shard) => sum + shard.counts[name], 0);
const firstColumn = (values) => JSON.stringify([...values.filter((_, place) => place % DIM === 0)]);

const table = await cluster.createTable({
  name: "node-example",
  dim: DIM,
  dtype: "D_TYPE_FLOAT32",
  rule: sgd(0.5),
});

const bags = [[1, 2, 3], [], [-(2n ** 63n), 2n ** 63n - 1n, 3], [2]];
const ones = new Float32Array(bags.length * DIM).fill(1);
const pushedTo = await cluster.push(table, bags, ones);
await Promise.all(pushedTo.map((shard) => shard.resend())); // As if the answers had been lost.
console.log(`shards that knew the push as a repeat: ${total("repeated")}`);
console.log(`sums: ${firstColumn(await cluster.sum(table, bags))}`);
console.log(`maxima: ${firstColumn(await cluster.max(table, bags))}`);

// Each shard gets and returns 8 MiB, which takes several frames.
const many = Array.from({ length: 8192 }, (_, number) => [1000 + number]);
const gradient = Float32Array.from({ length: many.length * DIM }, (_, place) => place);
const sentBefore = total("framesSent");
await cluster.push(table, many, gradient);
console.log(`frames of a large push: ${total("framesSent") - sentBefore}`);
const receivedBefore = total("framesReceived");
const rows = await cluster.sum(table, many);
console.log(`frames of a large answer: ${total("framesReceived") - receivedBefore}`);
console.log(`sum of its numbers: ${rows.reduce((sum, value) => sum + value, 0)}`);

cluster.close();
