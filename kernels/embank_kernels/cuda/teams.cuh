// How threads share out work. A team is the blockDim.x threads that take one item, such as a bag or
// a row. Each thread takes a pack of VECTOR adjacent columns, so a team's loads coalesce, and
// narrow rows fill a warp with several teams. blockIdx.y spreads a wide item over more teams.

template <class T>
struct alignas(sizeof(T) * VECTOR < 16 ? sizeof(T) * VECTOR : 16) Pack {
  T at[VECTOR];
};

#define EACH_ELEMENT(i) _Pragma("unroll") for (int i = 0; i < VECTOR; ++i)
#define EACH_PACK(column, columns) \
  for (i64 column = first_column(); column < (columns); column += column_step())

template <class T> __device__ inline Pack<T> load(const T* from) {
  return *reinterpret_cast<const Pack<T>*>(from);
}
template <class T> __device__ inline void store(T* to, const Pack<T>& pack) {
  *reinterpret_cast<Pack<T>*>(to) = pack;
}

__device__ inline i64 team_item() { return i64(blockIdx.x) * blockDim.y + threadIdx.y; }
__device__ inline i64 first_column() { return i64(blockIdx.y * blockDim.x + threadIdx.x) * VECTOR; }
__device__ inline i64 column_step() { return i64(gridDim.y * blockDim.x) * VECTOR; }

// What follows needs a team of at most a warp, and all of its threads must make the call.
__device__ inline unsigned team_mask() {
  return (0xFFFFFFFFu >> (32 - blockDim.x)) << (threadIdx.y * blockDim.x % 32);
}

template <class T, T combine(T, T)> __device__ inline T team_reduce(T value) {
  for (int distance = blockDim.x / 2; distance; distance /= 2)
    value = combine(value, __shfl_xor_sync(team_mask(), value, distance));
  return value;
}

template <class T> __device__ inline T team_sum(T value) { return team_reduce<T, plus<T>>(value); }
__device__ inline bool team_any(bool holds) { return __any_sync(team_mask(), holds); }
__device__ inline void team_wait() { __syncwarp(team_mask()); }
