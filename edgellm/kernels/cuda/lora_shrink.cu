// out = norm(x) A[entry - 1]ᵀ in float32, where `entry` is that of a row's sequence, or zeros if it is 0: the first half
// of a LoRA update. A has N rows, the ranks of all the projections that share x.
//
// A block takes RANKS rows of A and TOKENS rows of x, and its threads share K. In decode the next GEMV waits for this
// kernel, so all that counts is latency: a block has one row of each, and holds its first AHEAD steps of A from before the
// previous kernel has finished. What is left is one read of x and one barrier, since the norm's scale is applied last.
// Prefill has larger tiles, whose rows are of one sequence, and no norm.
#include "common.cuh"

using T = Element<DTYPE>;
using Gain = Element<GAIN_DTYPE>;
using Shift = Element<SHIFT_DTYPE>;
enum Norm { NO_NORM, RMS_NORM, LAYER_NORM };
constexpr int VEC = Vector<T>::SIZE, STEP = THREADS * VEC, WARPS = THREADS / 32, OUTPUTS = TOKENS * RANKS;
constexpr int SQUARES = OUTPUTS, SHIFTED = OUTPUTS + 1, SUMS = OUTPUTS + (SHIFT_DTYPE ? 2 : NORM != NO_NORM);
static_assert(OUTPUTS <= THREADS && (NORM == NO_NORM || OUTPUTS == 1));

template <typename E> struct alignas(sizeof(E) * VEC < 16 ? 8 : 16) Several { E at[VEC]; };

struct Constants {
  Vector<T> a[RANKS];
  Several<Gain> gain;
  Several<Shift> shift;
};

KERNEL(const T* x, const Gain* gain, const Shift* shift, const T* table, const int* adapter, float* out, int rows) {
  __shared__ float partial[WARPS][SUMS];
  release_successor();
  const int first = blockIdx.y * TOKENS, own = threadIdx.x * VEC;
  const int entry = adapter[LORA_TOKENS ? first / max(LORA_TOKENS, 1) : 0];  // uploaded, never a kernel's result
  const T* a = table + ((size_t)max(entry - 1, 0) * N + blockIdx.x * RANKS) * K;
  auto constants_at = [&](int k) {
    Constants c;
    UNROLLED for (int r = 0; r < RANKS; ++r) (uint4&)c.a[r] = load_weights(a + r * K + k);
    if (GAIN_DTYPE) c.gain = *(const Several<Gain>*)(gain + k);
    if (SHIFT_DTYPE) c.shift = *(const Several<Shift>*)(shift + k);
    return c;
  };
  auto input = [&](int token, int k) { return *(const Vector<T>*)(x + (size_t)min(first + token, rows - 1) * K + k); };
  // Every thread loads, so that no branch parts the loads. One that is past the end of the row drops its sums.
  auto within = [&](int step) { return K % STEP ? min(step * STEP + own, K - VEC) : step * STEP + own; };
  Constants ahead[larger(AHEAD, 1)];
  if (entry) UNROLLED for (int step = 0; step < AHEAD; ++step) ahead[step] = constants_at(within(step));
  await_inputs();

  float result = 0.f;
  if (entry) {
    float centre = 0.f, sums[SUMS] = {};
    if (NORM == LAYER_NORM) {
      for (int k = own; k < K; k += STEP) {
        const Vector<T> v = input(0, k);
        UNROLLED for (int i = 0; i < VEC; ++i) centre += v.at[i];
      }
      centre = block_reduce(centre, Sum()) * (1.f / K);
    }
    auto accumulate = [&](const Constants& c, const Vector<T>& v, int token) {
      UNROLLED for (int i = 0; i < VEC; ++i) {
        const float centred = float(v.at[i]) - centre, scaled = GAIN_DTYPE ? centred * float(c.gain.at[i]) : centred;
        UNROLLED for (int r = 0; r < RANKS; ++r) sums[token * RANKS + r] = fmaf(float(c.a[r].at[i]), scaled, sums[token * RANKS + r]);
        if constexpr (NORM != NO_NORM) sums[SQUARES] = fmaf(centred, centred, sums[SQUARES]);
        if constexpr (SHIFT_DTYPE != 0) sums[SHIFTED] = fmaf(float(c.a[0].at[i]), float(c.shift.at[i]), sums[SHIFTED]);
      }
    };
    Vector<T> inputs[larger(AHEAD, TOKENS)];
    UNROLLED for (int step = 0; step < AHEAD; ++step) inputs[step] = input(0, within(step));
    UNROLLED for (int step = 0; step < AHEAD; ++step)
      if (K % STEP == 0 || step * STEP + own < K) accumulate(ahead[step], inputs[step], 0);
    if (AHEAD * STEP < K) for (int k = AHEAD * STEP + own; k < K; k += STEP) {
      const Constants c = constants_at(k);
      UNROLLED for (int token = 0; token < TOKENS; ++token) inputs[token] = input(token, k);
      UNROLLED for (int token = 0; token < TOKENS; ++token) accumulate(c, inputs[token], token);
    }
    UNROLLED for (int i = 0; i < SUMS; ++i)
      if (const float sum = warp_reduce(sums[i], Sum()); threadIdx.x % 32 == 0) partial[threadIdx.x / 32][i] = sum;
    __syncthreads();
    auto total = [&](int i) {
      float sum = 0.f;
      UNROLLED for (int warp = 0; warp < WARPS; ++warp) sum += partial[warp][i];
      return sum;
    };
    result = total(threadIdx.x % OUTPUTS);
    if constexpr (NORM != NO_NORM) result *= rsqrtf(total(SQUARES) * (1.f / K) + EPS);
    if constexpr (SHIFT_DTYPE != 0) result += total(SHIFTED);
  }
  if (const int row = first + threadIdx.x / RANKS; threadIdx.x < OUTPUTS && row < rows)
    out[(size_t)row * N + blockIdx.x * RANKS + threadIdx.x % RANKS] = result;
}
