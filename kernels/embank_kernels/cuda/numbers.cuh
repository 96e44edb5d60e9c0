// The types that arrays hold. No CUDA header is included, so NVRTC needs no toolkit.

using i64 = long long;
using u64 = unsigned long long;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
struct code8 { unsigned char bits; };  // A byte of an int8 row. See columns.cuh.

// A stored number in its compute type.
template <class T> __device__ inline T widen(T x) { return x; }
__device__ inline float widen(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
__device__ inline float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// The reverse. Floats round to nearest even, and a counter truncates.
template <class T, class Wide> __device__ inline void narrow(T& out, Wide x) { out = T(x); }
__device__ inline void narrow(f16& out, float x) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x));
}
__device__ inline void narrow(f16& out, double x) {
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(out.bits) : "d"(x));
}
template <class Wide> __device__ inline void narrow(bf16& out, Wide x) {
  const unsigned bits = __float_as_uint(float(x));
  out.bits = x == x ? (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 : 0x7FC0;
}

template <class T, class Wide> __device__ inline T stored_as(Wide x) {
  T out;
  narrow(out, x);
  return out;
}

__device__ inline float infinity() { return __uint_as_float(0x7F800000); }

template <class T, class Wide> __device__ inline bool stays_finite(Wide x) {
  return fabs(widen(stored_as<T>(x))) < infinity();
}

template <class T> __device__ inline T smaller(T a, T b) { return a < b ? a : b; }
template <class T> __device__ inline T larger(T a, T b) { return a > b ? a : b; }
template <class T> __device__ inline T plus(T a, T b) { return a + b; }

// These two pass a NaN on, and the sign of NaN is 0.
template <class T> __device__ inline T minimum(T a, T b) { return b < a || b != b ? b : a; }
template <class T> __device__ inline T maximum(T a, T b) { return b > a || b != b ? b : a; }
template <class T> __device__ inline T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : T(0); }
