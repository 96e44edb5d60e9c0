// The shards as one whole: creating a table, looking up bags and pushing their gradients.
//
// It handles float32 tables in the mode Async, without TLS. Await each call before the next.

import { Payload, readArray } from "./arrays.js";
import { split } from "./routing.js";
import { Shard, randomId } from "./shard.js";

/** The rule that rule.proto gives as its example. */
export function sgd(lr) {
  return {
    name: "SGD",
    nodes: [
      { op: "OP_OPERAND", value: 0 },
      { op: "OP_OPERAND", value: 1 },
      { op: "OP_SCALAR", value: 0 },
      { op: "OP_MULTIPLY", args: [2, 1] },
      { op: "OP_SUBTRACT", args: [0, 3] },
    ],
    weightNode: 4,
    hyperparameters: [{ name: "lr", values: [lr] }],
  };
}

export class Cluster {
  /** `shards` are in the order of their numbers. */
  constructor(shards) {
    this.shards = shards;
  }

  /** CONNECTING in shard.proto. The addresses may be in any order. */
  static async connect(addresses, token) {
    const shards = addresses.map((address) => new Shard(address, token));
    const found = await Promise.all(shards.map((shard) => shard.describe()));
    const names = new Set(found.map((one) => one.cluster).filter(Boolean));
    const numbers = new Set(found.map((one) => one.shard));
    const sizesAgree = found.every((one) => one.shards === shards.length);
    if (names.size > 1 || numbers.size < shards.length || !sizesAgree) {
      throw new Error(`${addresses} are not the shards of one whole cluster`);
    }
    if (found.some((one) => one.protocol < 1)) throw new Error("a shard is too old");
    const ordered = [];
    found.forEach(({ shard, cluster }, place) => {
      shards[place].to = { shard, shards: shards.length, cluster };
      ordered[shard] = shards[place];
    });
    return new Cluster(ordered);
  }

  close() {
    for (const shard of this.shards) shard.close();
  }

  /** CREATING in table.proto. Returns the `TableInfo` of the table that has the name. */
  async createTable(spec) {
    const [first, ...others] = this.shards;
    const proposal = { table: randomId(), spec, stage: "STAGE_CREATING" };
    const { table } = await first.change({ createTable: proposal });
    if (table.stage === "STAGE_CREATING") {
      const { id, lineage, stage, mode, placement } = table;
      const createTable = { table: id, lineage, spec: table.spec, stage, mode, placement };
      const setStage = { table: id, stage: "STAGE_READY" };
      await Promise.all(others.map((shard) => shard.change({ createTable })));
      await Promise.all(others.map((shard) => shard.change({ setStage })));
      await first.change({ setStage });
    }
    return this.table(spec.name);
  }

  /** The `TableInfo` of a table that is ready, and the same on all shards. */
  async table(name) {
    const answers = await Promise.all(this.shards.map((shard) => shard.describe(name)));
    const infos = answers.map((answer) => answer.tables[0]);
    const [table] = infos;
    if (table?.stage !== "STAGE_READY") throw new Error(`there is no table "${name}" that is ready`);
    infos.forEach((info, shard) => {
      if (info?.id !== table.id) throw new Error(`shard ${shard} has lost table "${name}"`);
      if (info.mode?.synchronous) throw new Error(`table "${name}" is Sync on shard ${shard}`);
      if (info.mode?.asynchronous?.maxStaleness !== table.mode?.asynchronous?.maxStaleness) {
        throw new Error(`table "${name}" has another mode on shard ${shard} than on shard 0`);
      }
    });
    if (table.spec.dtype !== "D_TYPE_FLOAT32") throw new Error(`table "${name}" is not float32`);
    return table;
  }

  /** Each bag's sum, as (bags, dim) in one Float32Array. `bags` is an array of arrays of ids. */
  async sum(table, bags) {
    const sums = new Float32Array(bags.length * table.spec.dim);
    for (const { results, payload } of await this.#lookup(table, bags, "QUERY_KIND_SUM")) {
      readArray(payload, results[0].values).forEach((value, place) => (sums[place] += value));
    }
    return sums;
  }

  /** Each bag's maximum, as `sum` gives it. That of an empty bag is 0. */
  async max(table, bags) {
    const maxima = new Float32Array(bags.length * table.spec.dim).fill(-Infinity);
    for (const { results, payload } of await this.#lookup(table, bags, "QUERY_KIND_MAX")) {
      const winners = readArray(payload, results[0].winners);
      readArray(payload, results[0].values).forEach((value, place) => {
        if (winners[place] >= 0) maxima[place] = Math.max(maxima[place], value);
      });
    }
    return maxima.map((value) => (value === -Infinity ? 0 : value));
  }

  /** Push the gradient of `sum`, a Float32Array of its shape. Returns the shards that it went to. */
  push(table, bags, gradient) {
    return this.#eachPart(table, bags, async (shard, ownBags, payload) => {
      const values = payload.add(gradient, [bags.length, table.spec.dim]);
      const gradients = [{ table: table.id, bags: ownBags, values }];
      await shard.change({ push: { gradients } }, payload.bytes());
      return shard;
    });
  }

  #lookup(table, bags, kind) {
    return this.#eachPart(table, bags, (shard, ownBags, payload) =>
      shard.lookup([{ table: table.id, kind, bags: ownBags }], payload.bytes()),
    );
  }

  /** Call the shards at once. It waits for all, so that no call is in flight after an error. */
  async #eachPart(table, bags, call) {
    const holders = table.placement.length > 0 ? table.placement : [...this.shards.keys()];
    const calls = split(bags, holders).map(({ shard, ids, offsets }) => {
      const payload = new Payload();
      const ownBags = {
        ids: payload.add(BigInt64Array.from(ids)),
        offsets: payload.add(Int32Array.from(offsets)),
      };
      return call(this.shards[shard], ownBags, payload);
    });
    await Promise.allSettled(calls);
    return Promise.all(calls);
  }
}
