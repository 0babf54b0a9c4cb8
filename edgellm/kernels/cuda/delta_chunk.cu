// The gated delta rule over many tokens, 32 at a time, on the tensor cores.
//
// The columns of the state M are independent, so a block owns 32 of them for one head, and keeps them in shared
// memory from the first token to the last. With G the running sum of log decays in a chunk and D[i][j] = exp(Gi - Gj),
//   (I + beta (K Kᵀ ∘ D) below the diagonal) U = beta (V - exp(G) K M)      the chunk's deltas
//   out = exp(G) Q M + (Q Kᵀ ∘ D up to the diagonal) U
//   M'  = exp(G_last) M + (exp(G_last - G) K)ᵀ U
// Every exponent is at most 0. The triangular system is solved by substitution, which is stable where a series for
// its inverse is not. The state is float32. So are the products, but for a model in bfloat16, which is coarser than TF32.
#include "delta.cuh"

constexpr int C = 32, WIDTH = round_up(KEY_SIZE, 16), K_STRIDE = WIDTH + 4, U_STRIDE = C + 4;  // strides spread over the banks

struct Shared {
  float q[C][K_STRIDE], k[C][K_STRIDE], m[C][K_STRIDE];  // m and u are transposed: [column][...]
  float u[C][U_STRIDE], mixing[C][U_STRIDE], reading[C][U_STRIDE], out[C][U_STRIDE];
  float g[C], beta[C], fade[C];
};

// use(i, j, sum over k of a(i, k) b(k, j)), with the 16 by 8 tiles dealt out over the warps.
template <int M, int N, int DEPTH, typename A, typename B, typename Use> __device__ inline void multiply(A a, B b, Use use) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int tile = threadIdx.x / 32; tile < M / 16 * (N / 8); tile += THREADS / 32) {
    const int i = tile / (N / 8) * 16 + g, j = tile % (N / 8) * 8;
    float c[4] = {};
    _Pragma("unroll 4") for (int step = 0; step < DEPTH; step += 8) {
      const int k = step + t;
      const unsigned rows[4] = {__float_as_uint(a(i, k)), __float_as_uint(a(i + 8, k)), __float_as_uint(a(i, k + 4)),
                                __float_as_uint(a(i + 8, k + 4))};
      const unsigned first = __float_as_uint(b(k, j + g)), second = __float_as_uint(b(k + 4, j + g));
      if (DTYPE == 3) mma_tf32(c, rows, first, second);
      else mma<float>(c, rows, first, second);
    }
    UNROLLED for (int n = 0; n < 4; ++n) use(i + n / 2 * 8, j + 2 * t + n % 2, c[n]);
  }
}

STATE_KERNEL(DELTA_INPUTS, T* out, int tokens) {
  Shared& s = *(Shared*)shared_memory();
  const int first_column = blockIdx.x * C, head = blockIdx.y, sequence = blockIdx.z, lane = threadIdx.x % 32;
  const bool own_column = first_column + lane < VALUE_SIZE;
  const int slot = SLOT_OF(sequence);
  state += ((size_t)(IS_PADDING(slot) ? 0 : slot) * HEADS + head) * KEY_SIZE * VALUE_SIZE + first_column + lane;
  release_successor();
  await_inputs();
  for (int i = threadIdx.x / 32; i < WIDTH; i += THREADS / 32) {
    s.m[lane][i] = own_column && i < KEY_SIZE ? state[i * VALUE_SIZE] : 0.f;
    if (i >= KEY_SIZE) s.q[lane][i] = s.k[lane][i] = 0.f;
  }

  for (int base = 0; base < tokens; base += C) {
    auto row_of = [&](int i) { return sequence * tokens + min(base + i, tokens - 1); };
    UNROLLED for (int n = 0; n < C * 32 / THREADS; ++n) {
      const int i = n * (THREADS / 32) + threadIdx.x / 32;
      s.u[lane][i] = own_column ? v(row_of(i), head, first_column + lane) : 0.f;
      stage_query_key(q, k, row_of(i), head, s.q[i], s.k[i]);
    }
    if (threadIdx.x < C) {
      const bool real = base + lane < count[sequence];
      float sum = real ? Decay(rate, time_bias, head)(decay(row_of(lane), head)) : 0.f;
      UNROLLED for (int distance = 1; distance < C; distance *= 2) {
        const float earlier = __shfl_sync(ALL_LANES, sum, max(lane - distance, 0));
        if (lane >= distance) sum += earlier;
      }
      s.g[lane] = sum, s.fade[lane] = expf(__shfl_sync(ALL_LANES, sum, C - 1) - sum);
      s.beta[lane] = real ? strength(beta(row_of(lane), head)) : 0.f;
    }
    __syncthreads();

    // [K; Q] times [K; M]ᵀ gives all four of the chunk's long products.
    multiply<2 * C, 2 * C, WIDTH>(
        [&](int i, int d) { return (i < C ? s.k[i] : s.q[i - C])[d]; },
        [&](int d, int j) { return (j < C ? s.k[j] : s.m[j - C])[d]; },
        [&](int row, int column, float x) {
          const int i = row % C, j = column % C;
          if (column >= C && row < C) s.u[j][i] = s.beta[i] * (s.u[j][i] - expf(s.g[i]) * x);
          else if (column >= C) s.out[i][j] = expf(s.g[i]) * x;
          else if (row < C) s.mixing[i][j] = j < i ? s.beta[i] * expf(s.g[i] - s.g[j]) * x : 0.f;
          else s.reading[i][j] = j <= i ? expf(s.g[i] - s.g[j]) * x : 0.f;
        });
    __syncthreads();

    if (threadIdx.x < C) {
      float u[C];
      UNROLLED for (int i = 0; i < C; ++i) {
        u[i] = s.u[lane][i];
        UNROLLED for (int j = 0; j < i; ++j) u[i] -= s.mixing[i][j] * u[j];
      }
      UNROLLED for (int i = 0; i < C; ++i) s.u[lane][i] = u[i];
    }
    __syncthreads();

    auto deltas = [&](int i, int j) { return s.u[j][i]; };
    multiply<C, C, C>([&](int i, int j) { return s.reading[i][j]; }, deltas, [&](int i, int j, float x) {
      if (base + i < tokens && first_column + j < VALUE_SIZE)
        out[((size_t)row_of(i) * HEADS + head) * VALUE_SIZE + first_column + j] = T(s.out[i][j] + x);
    });
    const float kept = expf(s.g[C - 1]);
    multiply<WIDTH, C, C>([&](int d, int i) { return s.k[i][d] * s.fade[i]; }, deltas,
                          [&](int d, int j, float x) { s.m[j][d] = kept * s.m[j][d] + x; });
    __syncthreads();
  }
  if (own_column && !IS_PADDING(slot))
    for (int i = threadIdx.x / 32; i < KEY_SIZE; i += THREADS / 32) state[i * VALUE_SIZE] = s.m[lane][i];
}
