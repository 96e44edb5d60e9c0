// From one float type to another. Settings: From, To.

extern "C" __global__ void cast(To* out, const From* values, i64 count) {
  EACH_PACK(index, count) {
    const Pack<From> given = load(values + index);
    Pack<To> result;
    EACH_ELEMENT(i) narrow(result.at[i], widen(given.at[i]));
    store(out + index, result);
  }
}
