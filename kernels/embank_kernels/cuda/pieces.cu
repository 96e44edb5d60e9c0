// Copying pieces of one buffer to addresses of their own. A team takes CHUNK bytes of a piece.
// Settings: CHUNK, a multiple of 16.

struct Piece {
  char* target;
  i64 start, size;  // In the buffer. `start` is a multiple of 16.
};

struct alignas(16) Quad {
  unsigned words[4];
};

template <class Word> __device__ inline void copy_as(char* to, const char* from, i64 size) {
  for (i64 word = threadIdx.x; word < size / i64(sizeof(Word)); word += blockDim.x)
    reinterpret_cast<Word*>(to)[word] = reinterpret_cast<const Word*>(from)[word];
}

extern "C" __global__ void write_pieces(Batch batch, const Piece* pieces, const char* buffer) {
  i64 number, chunk;
  if (!batch.find(number, chunk)) return;
  const Piece piece = pieces[number];
  const i64 done = chunk * CHUNK, size = smaller(piece.size - done, i64(CHUNK));
  char* to = piece.target + done;
  const char* from = buffer + piece.start + done;
  const u64 low_bits = reinterpret_cast<u64>(to) | u64(size);
  if (low_bits % 16 == 0) copy_as<Quad>(to, from, size);
  else if (low_bits % 4 == 0) copy_as<unsigned>(to, from, size);
  else copy_as<char>(to, from, size);
}
