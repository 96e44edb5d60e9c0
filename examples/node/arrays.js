// Arrays in a message's payload, as arrays.proto specifies. It assumes a little-endian machine.

const TYPES = { D_TYPE_FLOAT32: Float32Array, D_TYPE_INT32: Int32Array, D_TYPE_INT64: BigInt64Array };

export class Payload {
  #parts = [];
  #size = 0;

  /** Append a typed array, and return the `Array` message that describes it. */
  add(array, shape = [array.length]) {
    const dtype = Object.keys(TYPES).find((name) => array instanceof TYPES[name]);
    const offset = this.#size;
    const gap = Buffer.alloc((8 - (array.byteLength % 8)) % 8);
    this.#parts.push(Buffer.from(array.buffer, array.byteOffset, array.byteLength), gap);
    this.#size += array.byteLength + gap.length;
    return { dtype, shape, offset };
  }

  bytes() {
    return Buffer.concat(this.#parts);
  }
}

/** A copy of the elements that an `Array` message describes. */
export function readArray(payload, { dtype, shape, offset }) {
  const count = shape.reduce((product, length) => product * Number(length), 1);
  const array = new TYPES[dtype](count);
  payload.copy(Buffer.from(array.buffer), 0, Number(offset), Number(offset) + array.byteLength);
  return array;
}
