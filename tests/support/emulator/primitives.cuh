// Stands in for edgellm/kernels/cuda/primitives.cuh and CUDA's built-ins, so that g++ can run the kernels' own source.
// Blocks run one after another. Each thread is a fiber, and gives way at barriers, warp-wide instructions and
// `await_inputs`.
#pragma once
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <setjmp.h>
#include <utility>
#include "dependent_launch.cuh"

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static

struct Index { int x, y, z; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) float2 { float x, y; };
static Index threadIdx, blockIdx, gridDim;

namespace emulator {
struct Barrier { int arrived, generation; };
static jmp_buf fibers[THREADS], scheduler;
static Barrier block, warps[THREADS / 32];
static unsigned char* dynamic_shared;
static long progress;
static unsigned long long mailbox[2][THREADS][6];  // two, so that a lane may post again while others still read
static int turn[THREADS];
struct Copy { void* to; const void* from; int age; bool fetched; char data[16]; };
static Copy copies[THREADS][512];
static int pending[THREADS];

inline void give_way() {
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

inline void arrive(Barrier& barrier, int size) {
  const int generation = barrier.generation;
  ++progress;
  if (++barrier.arrived == size) barrier.arrived = 0, ++barrier.generation;
  while (barrier.generation == generation) give_way();
}

// Posts this lane's words, and returns those of the whole warp.
template <typename... W> inline auto exchange(W... words) {
  auto& box = mailbox[turn[threadIdx.x] ^= 1];
  int i = 0;
  ((box[threadIdx.x][i++] = words), ...);
  arrive(warps[threadIdx.x / 32], 32);
  return box + threadIdx.x / 32 * 32;
}
}  // namespace emulator

template <typename To, typename From> inline To bits(From from) {
  To to{};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}
inline float __uint_as_float(unsigned x) { return bits<float>(x); }
inline unsigned __float_as_uint(float x) { return bits<unsigned>(x); }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float exp2_normal(float x) { return x < -126.f ? 0.f : exp2f(x); }
inline float reciprocal(float x) { return 1.f / x; }
inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
constexpr int min(int a, int b) { return a < b ? a : b; }
constexpr int max(int a, int b) { return a > b ? a : b; }
inline int atomicAdd(int* to, int n) { return (*to += n) - n; }
inline bool arrive_last(int* counter, int count) { return !(*counter = (*counter + 1) % count); }
inline void __syncthreads() { emulator::arrive(emulator::block, THREADS); }
template <typename V> inline V __ldg(const V* from) { return *from; }
template <typename V> inline V __ldcg(const V* from) { return *from; }
template <typename V> inline V __shfl_sync(unsigned, V value, int lane) {
  return bits<V>(emulator::exchange(bits<unsigned long long>(value))[lane][0]);
}
template <typename V> inline V __shfl_xor_sync(unsigned, V value, int mask) {
  return __shfl_sync(0, value, threadIdx.x % 32 ^ mask);
}

inline float half_to_float(unsigned short x) { return bits<_Float16>(x); }
inline unsigned short float_to_half(float x) { return bits<unsigned short>((_Float16)x); }
inline unsigned short float_to_bfloat(float x) {
  const unsigned u = __float_as_uint(x);
  return x != x ? 0x7fff : (u + 0x7fff + (u >> 16 & 1)) >> 16;
}
inline unsigned floats_to_halves(float low, float high) { return float_to_half(low) | (unsigned)float_to_half(high) << 16; }
inline unsigned floats_to_bfloats(float low, float high) { return float_to_bfloat(low) | (unsigned)float_to_bfloat(high) << 16; }

inline unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
  unsigned word = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const unsigned char byte = ((unsigned long long)high << 32 | low) >> selector % 8 * 8;
    word |= (selector & 8 ? (byte >> 7) * 0xffu : byte) << 8 * i;
  }
  return word;
}
template <typename V> inline V kept(V value) { return value; }
inline unsigned low_twice(unsigned word) { return (word & 0xffff) * 0x10001u; }
inline unsigned high_twice(unsigned word) { return (word >> 16) * 0x10001u; }
inline unsigned choose_bits(unsigned a, unsigned b, unsigned mask) { return a & mask | b & ~mask; }
inline unsigned fma_halves(unsigned a, unsigned b, unsigned c) {
  auto one = [&](int n) { return float_to_half(fmaf(half_to_float(a >> n), half_to_float(b >> n), half_to_float(c >> n))); };
  return one(0) | (unsigned)one(16) << 16;
}
inline unsigned fma_bfloats(unsigned a, unsigned b, unsigned c) {
  auto one = [&](int n) { return float_to_bfloat(fmaf(bits<float>(a >> n << 16), bits<float>(b >> n << 16), bits<float>(c >> n << 16))); };
  return one(0) | (unsigned)one(16) << 16;
}

// `dot` multiplies one word of a by one of b.
template <typename Dot> inline void emulate_mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, Dot dot) {
  const auto lanes = emulator::exchange(a[0], a[1], a[2], a[3], b0, b1);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int word = 0; word < 8; ++word)
      c[i] += dot(lanes[g * 4 + word % 4][i / 2 + word / 4 * 2], lanes[(2 * t + i % 2) * 4 + word % 4][4 + word / 4]);
}
inline void mma_half(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  emulate_mma(c, a, b0, b1, [](unsigned x, unsigned y) {
    return half_to_float(x) * half_to_float(y) + half_to_float(x >> 16) * half_to_float(y >> 16);
  });
}
inline void mma_bfloat(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  emulate_mma(c, a, b0, b1, [](unsigned x, unsigned y) {
    return bits<float>(x << 16) * bits<float>(y << 16) + bits<float>(x & 0xffff0000u) * bits<float>(y & 0xffff0000u);
  });
}
inline void mma_tf32(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  emulate_mma(c, a, b0, b1, [](unsigned x, unsigned y) { return bits<float>(x & 0xffffe000u) * bits<float>(y & 0xffffe000u); });
}

inline void require_aligned(const void* address) {
  if ((size_t)address % 16) fprintf(stderr, "misaligned 16-byte access\n"), abort();
}
template <bool TRANSPOSED> inline void emulate_load_matrices(unsigned (&r)[4], const void* row) {
  require_aligned(row);
  const auto rows = emulator::exchange((size_t)row);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto at = [&](int m, int i, int j) -> unsigned { return ((const unsigned short*)rows[m * 8 + i][0])[j]; };
  for (int m = 0; m < 4; ++m)
    r[m] = TRANSPOSED ? at(m, 2 * t, g) | at(m, 2 * t + 1, g) << 16 : at(m, g, 2 * t) | at(m, g, 2 * t + 1) << 16;
}
inline void load_matrices(unsigned (&r)[4], const void* row) { emulate_load_matrices<false>(r, row); }
inline void load_matrices_transposed(unsigned (&r)[4], const void* row) { emulate_load_matrices<true>(r, row); }

// A copy lands only when it is awaited, and until then its destination holds NaN, so a missing wait shows.
// One that is issued before `await_inputs` reads its source at once.
inline void copy_async(void* to, const void* from, bool valid) {
  require_aligned(to), require_aligned(from);
  memset(to, 0xff, 16);
  auto& copy = emulator::copies[threadIdx.x][emulator::pending[threadIdx.x]++];
  copy = {to, from, 0, !valid || emulator::closed};
  if (valid && copy.fetched) memcpy(copy.data, from, 16);
}
inline void stream_async(void* to, const void* from, bool valid) { copy_async(to, from, valid); }
inline void commit_copies() {
  for (int i = 0; i < emulator::pending[threadIdx.x]; ++i) ++emulator::copies[threadIdx.x][i].age;
}
template <int NEWEST> inline void await_copies_but() {
  int left = 0;
  for (int i = 0; i < emulator::pending[threadIdx.x]; ++i) {
    const auto copy = emulator::copies[threadIdx.x][i];
    if (copy.age <= NEWEST) emulator::copies[threadIdx.x][left++] = copy;
    else memcpy(copy.to, copy.fetched ? copy.data : copy.from, 16);
  }
  emulator::pending[threadIdx.x] = left;
}
inline void await_copies() { await_copies_but<-1>(); }
inline uint4 load_weights(const void* from) { return require_aligned(from), *(const uint4*)from; }
inline unsigned load_byte(const void* from) { return *(const unsigned char*)from; }
inline unsigned load_short(const void* from) { return *(const unsigned short*)from; }
inline void prefetch(const void*) {}
inline void release_successor() {
#if !ENCLOSED
  emulator::overlap->released = true;
#endif
}
inline void await_inputs() {
  while (emulator::closed) emulator::give_way();
}
inline unsigned char* shared_memory() { return emulator::dynamic_shared; }
