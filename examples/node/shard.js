// Calls to one shard, by the rules at the top of shard.proto: streams, frames, marks and resends.

import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const PROTOCOL = 1;
const FRAME_BYTES = 3 << 20;
const PROBE_MS = 2_000;
const PAUSE_MS = 200;
const MOST_SENDS = 100;
const RETRIED = ["REASON_UNAVAILABLE", "REASON_WRONG_SHARD", "REASON_CANCELLED"];

// 64-bit fields are strings, since a Number would round them.
const definition = protoLoader.loadSync("embank_protos/v1/shard.proto", {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  longs: String,
  enums: String,
  defaults: true,
});
const { ShardService } = grpc.loadPackageDefinition(definition).embank.v1;

export function randomId() {
  return String(randomBytes(8).readBigUInt64LE() || 1n);
}

export class ShardError extends Error {
  constructor(reason, message) {
    super(`${reason}: ${message}`);
    this.reason = reason;
  }

  /** For a call that ended with a status. A refused token or a lost connection has no trailer. */
  static ofStatus({ code, details, metadata }) {
    const reason = metadata?.get("embank-reason")[0] ?? `REASON_${grpc.status[code]}`;
    return new ShardError(reason, details);
  }
}

/** Make one call at a time on it. */
export class Shard {
  /** The `Addressee` of its requests, once Describe has told who it is. */
  to = null;
  /** What this client has done, for the example to show. */
  counts = { framesSent: 0, framesReceived: 0, repeated: 0 };
  #address;
  #metadata = new grpc.Metadata();
  #stub = null;
  #streams = new Map();
  #seen = { epoch: "0", position: "0" };
  #client = null;
  #number = 0;
  #lastChange = null;

  constructor(address, token) {
    this.#address = address;
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
  }

  /** Drop the connection. The next call makes another. */
  close() {
    for (const { stream } of this.#streams.values()) stream.cancel();
    this.#streams.clear();
    this.#stub?.close();
    this.#stub = null;
  }

  describe(name = "") {
    return this.#untilAnswered(() => this.#unary("describe", this.#addressed({ name })));
  }

  lookup(queries, payload) {
    return this.#untilAnswered(() => this.#onStream("lookupStream", { queries }, payload));
  }

  /** Apply a change exactly once. `change` has one member of the `oneof` of ChangeRequest. */
  async change(change, payload = Buffer.alloc(0)) {
    if (this.#client === null) await this.register();
    const request = { ...change, client: this.#client, number: ++this.#number };
    this.#lastChange = { request, payload };
    try {
      return await this.resend();
    } catch (error) {
      if (error.reason !== "REASON_UNKNOWN_CLIENT") throw error;
      this.#client = null;
      if (error.sends > 1) throw error; // An earlier send may have been applied.
      return this.change(change, payload);
    }
  }

  /** Send the last change under its number. If it was applied before, the shard only answers. */
  async resend() {
    const { request, payload } = this.#lastChange;
    const answer = await this.#untilAnswered(() => this.#onStream("changeStream", request, payload));
    if (answer.repeated) this.counts.repeated++;
    return answer;
  }

  async register(cluster = "") {
    const send = () => this.#onStream("changeStream", { register: { cluster } }, Buffer.alloc(0));
    this.#client = (await this.#untilAnswered(send)).client;
    this.#number = 0;
  }

  async #untilAnswered(send) {
    for (let sends = 1; ; sends++) {
      try {
        const answer = await send();
        if (BigInt(answer.mark.position) > BigInt(this.#seen.position)) this.#seen = answer.mark;
        return answer;
      } catch (error) {
        error.sends = sends;
        if (!RETRIED.includes(error.reason) || sends === MOST_SENDS) throw error;
        this.close();
        await sleep(PAUSE_MS);
      }
    }
  }

  #addressed(request) {
    return { ...request, protocol: PROTOCOL, seen: this.#seen, to: this.to };
  }

  #connected() {
    return (this.#stub ??= new ShardService(this.#address, grpc.credentials.createInsecure(), {
      "grpc.max_receive_message_length": 16 << 20,
      "grpc.use_local_subchannel_pool": 1, // Or a new stub could reuse the old connection.
      "grpc.enable_http_proxy": 0,
    }));
  }

  async #unary(method, request) {
    const stub = this.#connected();
    const options = { deadline: Date.now() + 5 * PROBE_MS };
    try {
      return await promisify(stub[method].bind(stub))(request, this.#metadata, options);
    } catch (error) {
      if (error.code !== grpc.status.DEADLINE_EXCEEDED) throw ShardError.ofStatus(error);
      throw new ShardError("REASON_UNAVAILABLE", `${this.#address} gave no answer`);
    }
  }

  /** One call. The answer's `payload` is the whole of it. */
  async #onStream(method, request, payload) {
    const call = randomId();
    const { stream, messages } = this.#stream(method);
    let fields = { ...this.#addressed(request), call, payloadSize: payload.length };
    let sent = 0;
    do {
      stream.write({ ...fields, payload: payload.subarray(sent, sent + FRAME_BYTES) });
      this.counts.framesSent++;
      fields = {};
      sent += FRAME_BYTES;
    } while (sent < payload.length);

    const answer = await this.#next(method, messages, call);
    const pieces = [answer.payload];
    for (let size = answer.payload.length; size < Number(answer.payloadSize); ) {
      pieces.push((await this.#next(method, messages, call)).payload);
      size += pieces.at(-1).length;
    }
    if (answer.failure) throw new ShardError(answer.failure.reason, answer.failure.message);
    return { ...answer, payload: Buffer.concat(pieces) };
  }

  #stream(method) {
    if (!this.#streams.has(method)) {
      const stream = this.#connected()[method](this.#metadata);
      // Listened to for good, so that a stream which breaks while idle does not end the process.
      stream.on("error", () => {});
      this.#streams.set(method, { stream, messages: stream[Symbol.asyncIterator]() });
    }
    return this.#streams.get(method);
  }

  /** The stream's next message. It gives up when two probes in a row do not find the call. */
  async #next(method, messages, call) {
    const next = messages.next().catch((error) => ({ error: ShardError.ofStatus(error) }));
    for (let misses = 0; misses < 2; ) {
      const result = await Promise.race([next, sleep(PROBE_MS, null, { ref: false })]);
      if (result === null) {
        const { working } = await this.#unary("probe", { call });
        misses = working ? 0 : misses + 1;
      } else if (result.value) {
        this.counts.framesReceived++;
        return result.value;
      } else {
        this.#streams.delete(method);
        throw result.error ?? new ShardError("REASON_UNAVAILABLE", "the stream has ended");
      }
    }
    throw new ShardError("REASON_UNAVAILABLE", `${this.#address} is not working on the call`);
  }
}
