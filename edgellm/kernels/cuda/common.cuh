// Element types, reductions and the tensor-core MMA that the kernels share.
#pragma once
#include <primitives.cuh>

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void ENTRY
// A kernel that touches per-sequence state. With SLOTS, its first argument gives each sequence's slot in that state.
// A padding row has the slot -1: it reads slot 0, and writes no state.
#ifdef SLOTS
#define STATE_KERNEL(...) KERNEL(const int* slots, __VA_ARGS__)
#define SLOT_OF(sequence) slots[sequence]
#define IS_PADDING(slot) ((slot) < 0)
#else
#define STATE_KERNEL(...) KERNEL(__VA_ARGS__)
#define SLOT_OF(sequence) (sequence)
#define IS_PADDING(slot) false
#endif
#define UNROLLED _Pragma("unroll")
#define INF __uint_as_float(0x7f800000u)

using u64 = unsigned long long;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float LOG2E = 1.44269504f;

struct Half {
  unsigned short bits;
  Half() = default;
  __device__ explicit Half(float value) : bits(float_to_half(value)) {}
  __device__ operator float() const { return half_to_float(bits); }
  __device__ static unsigned pair(float low, float high) { return floats_to_halves(low, high); }
};

struct BFloat {
  unsigned short bits;
  BFloat() = default;
  __device__ explicit BFloat(float value) : bits(float_to_bfloat(value)) {}
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
  __device__ static unsigned pair(float low, float high) { return floats_to_bfloats(low, high); }
};

// The codes are those of launch.py. 0 also stands for an operand that is absent.
template <int CODE> struct ElementOf { using type = float; };
template <> struct ElementOf<2> { using type = Half; };
template <> struct ElementOf<3> { using type = BFloat; };
template <> struct ElementOf<4> { using type = unsigned; };
template <int CODE> using Element = typename ElementOf<CODE>::type;

template <typename T> struct alignas(16) Vector {
  static constexpr int SIZE = 16 / sizeof(T);
  T at[SIZE];
};

// A struct whose `at` is value(0) to value(COUNT - 1), as E. 16-bit numbers are rounded in pairs, which is faster.
template <typename E, int COUNT, typename Several, typename F> __device__ inline Several narrowed(F value) {
  constexpr bool PAIRS = sizeof(E) == 2 && COUNT % 2 == 0;
  Several result;
  UNROLLED for (int i = 0; i < COUNT; i += 1 + PAIRS) {
    if constexpr (PAIRS) {
      const unsigned pair = E::pair(value(i), value(i + 1));
      result.at[i].bits = pair, result.at[i + 1].bits = pair >> 16;
    } else {
      result.at[i] = E(value(i));
    }
  }
  return result;
}

__device__ constexpr int larger(int a, int b) { return a > b ? a : b; }
__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

__device__ inline float sigmoid(float x) { return reciprocal(1.f + exp2_normal(-LOG2E * x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }
__device__ inline float softplus(float x) { return x > 20.f ? x : log1pf(expf(x)); }

struct Sum {
  template <typename V> __device__ V operator()(V a, V b) const { return a + b; }
};
struct Max {
  template <typename V> __device__ V operator()(V a, V b) const { return a > b ? a : b; }
};

// Every one of each run of LANES lanes gets the result.
template <int LANES = 32, typename V, typename Op> __device__ inline V warp_reduce(V value, Op op) {
  UNROLLED for (int distance = LANES / 2; distance; distance /= 2)
    value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// THREADS must be a power of two.
template <typename V, typename Op> __device__ inline V block_reduce(V value, Op op) {
  constexpr int WARPS = THREADS / 32;
  __shared__ V partial[WARPS];
  value = warp_reduce(value, op);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  value = warp_reduce<WARPS>(partial[threadIdx.x % WARPS], op);
  __syncthreads();
  return value;
}

// c[16][8] += a[16][k] b[k][8], with k spanning 32 bytes. With g = lane / 4 and t = lane % 4, a lane holds
//   a: word t of row g, of row g + 8, then word t + 4 of each;  b: words t and t + 4 of column g;
//   c: columns 2t and 2t + 1 of row g, then of row g + 8.
template <typename T> __device__ void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);

template <> __device__ inline void mma<Half>(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma_half(c, a, b0, b1);
}

template <> __device__ inline void mma<BFloat>(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma_bfloat(c, a, b0, b1);
}

// TF32 keeps 10 bits. Each float is split into those and the rest, and three products give 20. They are added to
// `c` outside the tensor core, whose own sums truncate and would drift over a long row.
template <> __device__ inline void mma<float>(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  auto high = [](unsigned x) { return (x + 0x1000u) & 0xffffe000u; };
  auto low = [&](unsigned x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(high(x))); };
  const unsigned a_high[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
  const unsigned a_low[4] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
  float sum[4] = {};
  mma_tf32(sum, a_low, high(b0), high(b1));
  mma_tf32(sum, a_high, low(b0), low(b1));
  mma_tf32(sum, a_high, high(b0), high(b1));
  UNROLLED for (int i = 0; i < 4; ++i) c[i] += sum[i];
}

// As `mma` over 64 bytes of k, from 16 consecutive bytes of each row and column. A dot product does not care in
// which order k is visited, so operands can come straight from wide loads.
template <typename T> __device__ inline void mma_vectors(float (&c)[4], uint4 upper, uint4 lower, uint4 column) {
  const unsigned first[4] = {upper.x, lower.x, upper.y, lower.y}, second[4] = {upper.z, lower.z, upper.w, lower.w};
  mma<T>(c, first, column.x, column.y);
  mma<T>(c, second, column.z, column.w);
}

// A tensor [rows, heads, size] that lies somewhere inside a larger one.
template <int CODE, int OFFSET, int ROW_STRIDE, int HEAD_STRIDE> struct View {
  using type = Element<CODE>;
  const type* base;
  __device__ float operator()(int row, int head, int i = 0) const {
    return base[OFFSET + (size_t)row * ROW_STRIDE + head * HEAD_STRIDE + i];
  }
};
#define VIEW(NAME) View<NAME##_DTYPE, NAME##_OFFSET, NAME##_ROW_STRIDE, NAME##_HEAD_STRIDE>

// Calls use(row, column) for this thread's share of a tile that is ACROSS wide.
template <int COUNT, int ACROSS, typename F> __device__ inline void for_own_cells(F use) {
  constexpr bool REGULAR = THREADS % ACROSS == 0;  // a thread then keeps its column, and addresses differ by constants
  UNROLLED for (int j = 0; j < ceil_div(COUNT * ACROSS, THREADS); ++j) {
    const unsigned i = j * THREADS + threadIdx.x, own = threadIdx.x;
    if (COUNT * ACROSS % THREADS == 0 || i < COUNT * ACROSS)
      use(int(REGULAR ? j * (THREADS / ACROSS) + own / ACROSS : i / ACROSS), int((REGULAR ? own : i) % ACROSS));
  }
}

// Unsigned integers in the order of the floats.
__device__ inline unsigned rank_of(float x) {
  const unsigned bits = __float_as_uint(x + 0.f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The rank, then the complement of the index, so that a tie goes to the lowest index.
__device__ inline u64 key_of(float x, unsigned index) { return (u64)rank_of(x) << 32 | ~index; }

// A 32-bit mixer; kernels/noise.py has the same one.
__device__ inline unsigned scramble(unsigned x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// In (0, 1), exact in float32.
__device__ inline float uniform(unsigned key, unsigned index) {
  return ((scramble(scramble(index) + key) >> 9) + 0.5f) * 0x1p-23f;
}
