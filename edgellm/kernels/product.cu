// out = activation(norm(x) Wᵀ + bias) [* its gated half] [+ residual], for 1 to 8 rows of x.
//
// The time goes in reading W, so the layout serves that. A tile is 8 rows of W, and SPLIT warps share it along K.
// Each lane keeps UNROLL 16-byte loads in flight and feeds them straight to the tensor cores, where 8 rows of x cost
// the same as one. The first loads are issued before the previous kernel has finished. Blocks loop over tiles, so x
// is normalised into shared memory once a block.
//
// With CHOSEN experts, blockIdx.y is one row's choice of one expert, and only that expert's matrix is read.
#include "common.cuh"

using T = Element<DTYPE>;
using Gain = Element<GAIN_DTYPE>;
using Shift = Element<SHIFT_DTYPE>;
enum Norm { NO_NORM, RMS_NORM, LAYER_NORM };
enum Activation { IDENTITY, SILU, GELU, GELU_TANH, RELU, SIGMOID, SOFTCAP };

constexpr int VEC = Vector<T>::SIZE, WARPS = THREADS / 32, TILES = WARPS / SPLIT, MATRICES = 1 + GATED;
constexpr int BATCHES = ceil_div(K, 4 * VEC * SPLIT * UNROLL);
constexpr bool EVEN = K == BATCHES * 4 * VEC * SPLIT * UNROLL;

__device__ inline float activate(float x) {
  switch (ACTIVATION) {
    case SILU: return silu(x);
    case GELU: return 0.5f * x * (1.f + erff(x * 0.70710678f));
    case GELU_TANH: return 0.5f * x * (1.f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    case RELU: return x < 0.f ? 0.f : x;
    case SIGMOID: return sigmoid(x);
    case SOFTCAP: return CAP * tanhf(x / CAP);
    default: return x;
  }
}

template <typename E> __device__ inline void copy_row(E* to, const E* from) {
  for (int k = threadIdx.x * Vector<E>::SIZE; k < K; k += THREADS * Vector<E>::SIZE) copy_async(to + k, from + k, true);
}

template <typename F> __device__ inline float row_mean(const T* row, F term) {
  float sum = 0.f;
  for (int k = threadIdx.x * VEC; k < K; k += THREADS * VEC) {
    const Vector<T> v = *(const Vector<T>*)(row + k);
    UNROLLED for (int i = 0; i < VEC; ++i) sum += term(float(v.at[i]));
  }
  return block_reduce(sum, Sum()) / K;
}

// Each thread works on the elements that it copied. The reduction's barrier covers `gain` and `shift`.
__device__ inline void normalise(T* row, const Gain* gain, const Shift* shift) {
  const float mean = NORM == LAYER_NORM ? row_mean(row, [](float v) { return v; }) : 0.f;
  const float scale = rsqrtf(row_mean(row, [&](float v) { return (v - mean) * (v - mean); }) + EPS);
  for (int k = threadIdx.x * VEC; k < K; k += THREADS * VEC) {
    Vector<T> v = *(Vector<T>*)(row + k);
    UNROLLED for (int i = 0; i < VEC; ++i) {
      const float scaled = (float(v.at[i]) - mean) * scale * (GAIN_DTYPE ? float(gain[k + i]) : 1.f);
      v.at[i] = T(SHIFT_DTYPE ? scaled + float(shift[k + i]) : scaled);
    }
    *(Vector<T>*)(row + k) = v;
  }
}

KERNEL(const T* x, const T* weight, const T* bias, const Gain* gain, const Shift* shift, const T* residual,
       const long long* expert, Element<OUT_DTYPE>* out, int rows) {
  __shared__ float partial[2][WARPS][MATRICES][ROWS][8];
  T* staged = (T*)shared_memory();
  Gain* staged_gain = (Gain*)(staged + ROWS * STAGED_STRIDE);
  Shift* staged_shift = (Shift*)(staged_gain + (GAIN_DTYPE ? K : 0));
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  release_successor();

  if (CHOSEN) {
    await_inputs();
    weight += (size_t)expert[blockIdx.y] * WEIGHT_ROWS * K;
    x += (size_t)(blockIdx.y / CHOICES_PER_INPUT) * K;
    out += (size_t)blockIdx.y * N;
  }
  auto k_of = [&](int batch, int u) { return (((batch * SPLIT + warp % SPLIT) * UNROLL + u) * 4 + t) * VEC; };
  uint4 w[UNROLL][MATRICES];
  auto fetch = [&](int group, int batch, int u) {
    const int n = (group * TILES + warp / SPLIT) * 8 + g, k = k_of(batch, u);
    UNROLLED for (int m = 0; m < MATRICES; ++m) {
      const T* from = weight + (size_t)(n + (m ? UP_ROW : GATE_ROW)) * K + k;
      w[u][m] = n < N && (EVEN || k < K) ? load_weights(from) : make_uint4(0, 0, 0, 0);
    }
  };
  UNROLLED for (int u = 0; u < UNROLL; ++u) fetch(blockIdx.x, 0, u);
  if (GAIN_DTYPE) copy_row(staged_gain, gain);
  if (SHIFT_DTYPE) copy_row(staged_shift, shift);

  await_inputs();
  // The output that this thread finishes in each group of tiles.
  const int own_tile = threadIdx.x / (8 * ROWS), own_row = threadIdx.x / 8 % ROWS, own_column = threadIdx.x % 8;
  auto own_n = [&](int group) {
    return own_tile < TILES && own_row < rows ? (group * TILES + own_tile) * 8 + own_column : N;
  };
  auto load_residual = [&](int n) { return RESIDUAL && n < N ? residual[(size_t)own_row * N + n] : T(0.f); };
  T carried = load_residual(own_n(blockIdx.x));
  if (STAGED_STRIDE) {
    for (int row = 0; row < rows; ++row) copy_row(staged + row * STAGED_STRIDE, x + (size_t)row * K);
    await_copies();
    if (NORM != NO_NORM)
      for (int row = 0; row < rows; ++row) normalise(staged + row * STAGED_STRIDE, staged_gain, staged_shift);
    __syncthreads();
  }
  const T* input = STAGED_STRIDE ? staged + g * STAGED_STRIDE : x + (size_t)g * K;

  for (int group = blockIdx.x, turn = 0; group * TILES * 8 < N; group += gridDim.x, turn ^= 1) {
    float sums[MATRICES][4] = {};
    _Pragma("unroll 1") for (int batch = 0; batch < BATCHES; ++batch) {
      const bool last = batch == BATCHES - 1;
      UNROLLED for (int u = 0; u < UNROLL; ++u) {
        const int k = k_of(batch, u);
        const uint4 zero = make_uint4(0, 0, 0, 0), v = g < rows && (EVEN || k < K) ? *(const uint4*)(input + k) : zero;
        UNROLLED for (int m = 0; m < MATRICES; ++m) mma_vectors<T>(sums[m], v, zero, w[u][m]);
        fetch(last ? group + gridDim.x : group, last ? 0 : batch + 1, u);
      }
    }
    if (g < ROWS) UNROLLED for (int m = 0; m < MATRICES; ++m) {
      partial[turn][warp][m][g][2 * t] = sums[m][0];
      partial[turn][warp][m][g][2 * t + 1] = sums[m][1];
    }
    __syncthreads();
    if (const int n = own_n(group); n < N) {
      float total[MATRICES];
      UNROLLED for (int m = 0; m < MATRICES; ++m) {
        total[m] = BIAS ? float(bias[n + (m ? UP_ROW : GATE_ROW)]) : 0.f;
        UNROLLED for (int s = 0; s < SPLIT; ++s) total[m] += partial[turn][own_tile * SPLIT + s][m][own_row][own_column];
      }
      const float result = activate(total[0]) * (GATED ? total[MATRICES - 1] : 1.f) + float(carried);
      out[(size_t)own_row * N + n] = Element<OUT_DTYPE>(result);
    }
    carried = load_residual(own_n(group + gridDim.x));
  }
}
