// A pack of a row's columns, read in the compute type. Settings: Stored, the rows' type.
// embank_kernels/quantizing.py gives the layout of an int8 row.

constexpr int TRAILER_BYTES = 8;

// How many elements a row of `dim` columns takes.
__device__ inline i64 stored_width(i64 dim) {
  return sizeof(Stored) == sizeof(code8) ? dim + TRAILER_BYTES : dim;
}

template <class T>
struct Columns {
  Pack<T> pack;

  __device__ auto operator[](int i) const { return widen(pack.at[i]); }
};

template <>
struct Columns<code8> {
  Pack<code8> pack;
  float scale, offset;

  __device__ float operator[](int i) const { return fma(float(pack.at[i].bits), scale, offset); }
};

template <class T> __device__ inline Columns<T> columns_of(const T* row, i64 column, i64) {
  return {load(row + column)};
}

// A row's scale and offset are aligned only as its packs are.
__device__ inline float float_at(const code8* from) {
  return __uint_as_float(from[0].bits | from[1].bits << 8 | from[2].bits << 16 |
                         unsigned(from[3].bits) << 24);
}

struct alignas(VECTOR < 8 ? 4 : 8) Trailer {
  float scale, offset;
};

__device__ inline Columns<code8> columns_of(const code8* row, i64 column, i64 dim) {
  if (VECTOR < 4) return {load(row + column), float_at(row + dim), float_at(row + dim + 4)};
  const Trailer trailer = *reinterpret_cast<const Trailer*>(row + dim);
  return {load(row + column), trailer.scale, trailer.offset};
}
