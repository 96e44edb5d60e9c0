// What embank's kernels use of CUDA C++, for the CPU. Warps run one after another, and a warp's 32
// threads are fibres that take turns wherever they wait for each other.

#include <setjmp.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __noinline__ __attribute__((noinline))

struct Index { unsigned x, y, z; };
static Index gridDim, blockDim, blockIdx, threadIdx;

#define OF_ONE(name)                                            \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
OF_ONE(fabs) OF_ONE(sqrt) OF_ONE(exp) OF_ONE(log)
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float pow(float x, float y) { return __builtin_powf(x, y); }
inline double pow(double x, double y) { return __builtin_pow(x, y); }

template <class To, class From> To same_bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }
template <class T> T atomicAdd(T* total, T more) {
  const T old = *total;
  *total += more;
  return old;
}

// PTX instructions. Each `asm` statement becomes a call to one of these.
inline float cvt_f32_f16(unsigned short x) { return same_bits<_Float16>(x); }
inline unsigned short cvt_rn_f16_f32(float x) { return same_bits<unsigned short>(_Float16(x)); }
inline unsigned short cvt_rn_f16_f64(double x) { return same_bits<unsigned short>(_Float16(x)); }

namespace {
namespace warp {

enum Status { DONE, WRONG_PARAMETERS, DEADLOCK, WRONG_MASK };
constexpr int SIZE = 32;

struct Lane {
  jmp_buf place;  // Switching with swapcontext would cost a system call each time.
  bool running;
  unsigned long meetings, offered[2];  // A lane is at most one meeting ahead of its partners.
  char stack[1 << 17];
};
Lane lanes[SIZE];
jmp_buf scheduler;
int lane;
bool progressed;
Status status;
void (*kernel)();
const char* parameters;

__attribute__((noinline)) void leave(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void serve() {
  for (;;) {
    leave(lanes[lane].place, scheduler);
    kernel();
    lanes[lane].running = false;
    progressed = true;
  }
}

__attribute__((noinline)) void start_fibre() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = lanes[lane].stack;
  context.uc_stack.ss_size = sizeof lanes[lane].stack;
  makecontext(&context, serve, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Offers a value, and waits until every lane of the mask has. Returns where the offers are.
__attribute__((noinline)) int meet(unsigned mask, unsigned long value) {
  if (!(mask >> lane & 1)) status = WRONG_MASK;
  const unsigned long meeting = ++lanes[lane].meetings;
  lanes[lane].offered[meeting % 2] = value;
  progressed = true;
  for (unsigned rest = mask; rest; rest &= rest - 1)
    while (lanes[__builtin_ctz(rest)].meetings < meeting) leave(lanes[lane].place, scheduler);
  return meeting % 2;
}

void run(unsigned first_thread) {
  for (int n = 0; n < SIZE; ++n) {
    lanes[n].running = first_thread + n < blockDim.x * blockDim.y;
    lanes[n].meetings = 0;
  }
  for (bool running = true; running && !status;) {
    running = progressed = false;
    for (lane = 0; lane < SIZE; ++lane) {
      if (!lanes[lane].running) continue;
      threadIdx = {(first_thread + lane) % blockDim.x, (first_thread + lane) / blockDim.x, 0};
      leave(scheduler, lanes[lane].place);
      running |= lanes[lane].running;
    }
    if (running && !progressed) status = DEADLOCK;
  }
}

Status run_grid(const unsigned* shape) {
  static bool started;
  if (!started || status)
    for (lane = 0; lane < SIZE; ++lane) start_fibre();
  started = true;
  status = DONE;
  gridDim = {shape[0], shape[1], 1};
  blockDim = {shape[3], shape[4], 1};
  // Backwards, since a GPU promises no order and forwards is the one that hides a reliance on it.
  for (blockIdx.y = gridDim.y; blockIdx.y--;)
    for (blockIdx.x = gridDim.x; blockIdx.x--;)
      for (unsigned first = 0; first < blockDim.x * blockDim.y; first += SIZE) run(first);
  return status;
}

template <class T> T next(const char*& cursor) {
  T value;
  __builtin_memcpy(&value, cursor, sizeof value);
  cursor += sizeof value;
  return value;
}

template <class... Types>
Status launch(void (*function)(Types...), const unsigned* shape, const char* given, long size) {
  if (size != (0 + ... + sizeof(Types))) return WRONG_PARAMETERS;
  static void (*typed)(Types...);
  struct Call {  // Braces read the parameters from left to right, as parentheses need not.
    Call(Types... values) { typed(values...); }
  };
  typed = function;
  parameters = given;
  kernel = [] {
    const char* cursor = parameters;
    Call{next<Types>(cursor)...};
  };
  return run_grid(shape);
}

}  // namespace warp
}  // namespace

inline void __syncwarp(unsigned mask) { warp::meet(mask, 0); }

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
  const int at = warp::meet(mask, same_bits<unsigned long>(value)), other = warp::lane ^ distance;
  if (!(mask >> other & 1)) warp::status = warp::WRONG_MASK;
  return same_bits<T>(warp::lanes[other].offered[at]);
}

inline bool __any_sync(unsigned mask, bool holds) {
  const int at = warp::meet(mask, holds);
  for (; mask; mask &= mask - 1)
    if (warp::lanes[__builtin_ctz(mask)].offered[at]) return true;
  return false;
}

#define EXPORT(name)                                                            \
  extern "C" __attribute__((visibility("default"))) int launch_##name(          \
      const unsigned* shape, const char* parameters, long size) {               \
    return warp::launch(name, shape, parameters, size);                         \
  }
