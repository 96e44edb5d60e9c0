// Lets a test call the Node client: a JSON request on each line in, and its outcome on each line out.

import { createInterface } from "node:readline";

import { Cluster, sgd } from "../../examples/node/cluster.js";
import { shardOf } from "../../examples/node/routing.js";

let cluster;
let table;
const calls = {
  shardsOf: (ids, shards) => ids.map((id) => shardOf(BigInt(id), shards)),
  connect: async (addresses, token) => void (cluster = await Cluster.connect(addresses, token)),
  create: async (spec) => void (table = await cluster.createTable({ ...spec, rule: sgd(1) })),
  open: async (name) => void (table = await cluster.table(name)),
  sum: async (bags) => [...(await cluster.sum(table, bags))],
  max: async (bags) => [...(await cluster.max(table, bags))],
  push: async (bags, values) => void (await cluster.push(table, bags, Float32Array.from(values))),
  repeats: () => cluster.shards.map((shard) => shard.counts.repeated),
};

for await (const line of createInterface({ input: process.stdin })) {
  const [name, ...args] = JSON.parse(line);
  try {
    console.log(JSON.stringify({ value: (await calls[name](...args)) ?? null }));
  } catch (error) {
    console.log(JSON.stringify({ error: error.message }));
  }
}
cluster?.close();
