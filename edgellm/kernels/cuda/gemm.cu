// out = activation(x Wᵀ + bias [+ a LoRA update]) [* its gated half] [+ residual], for more rows of x than gemv.cu takes.
//
// A tile is FEATURES outputs of ROWS rows, so up to ROWS rows read each weight once, and W is never stored dequantized.
// Tiles that share their part of W are neighbours. The first `whole` blocks take a tile each. The tiles that are left
// would not fill the GPU, so the other blocks take even shares of their steps along K (Stream-K). The last block to
// finish its part of a tile adds up the parts, always in the same order.
//
// With CHOSEN experts, sort_choices.cu has listed each tile's expert and rows.
#include "gemm_stages.cuh"
#include "lora_expand.cuh"

using Out = Element<OUT_DTYPE>;
constexpr int ACROSS = ceil_div(N, FEATURES), SUM_STRIDE = HEIGHT + 4;
constexpr int OUTPUTS = N % 4 ? 1 : 4, BATCH = 4;  // that a thread writes at once, and its loads in flight

template <typename E> struct alignas(OUTPUTS * sizeof(E)) Outputs { E at[OUTPUTS]; };

// Leaves the tile's sums in shared memory, as [row][SUM_STRIDE]. It takes no more columns than the rows need.
template <int COLUMNS, typename F> __device__ inline void sum_tile(Pipeline& pipeline, const T* x, int rows, F row_of) {
  constexpr int FEWER = FINE ? COLUMNS * 5 / 6 : COLUMNS / 2;  // 8, 6, 5 and 4 fit the lengths of a short prefill
  if constexpr (8 * COLUMNS > FEWEST_ROWS)
    if (rows <= 8 * FEWER) return sum_tile<FEWER>(pipeline, x, rows, row_of);
  float sums[TILES][COLUMNS][4] = {};
  pipeline.multiply(sums, x, rows, row_of);
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float* own = (float*)shared_memory() + 2 * t * SUM_STRIDE + warp / SPLIT * TILES * 16 + g;
  UNROLLED for (int turn = 0; turn < SPLIT; ++turn) {
    __syncthreads();
    if (warp % SPLIT == turn) UNROLLED for (int tile = 0; tile < TILES; ++tile) UNROLLED for (int i = 0; i < 4 * COLUMNS; ++i) {
      float& sum = own[(i / 4 * 8 + i % 2) * SUM_STRIDE + tile * 16 + i / 2 % 2 * 8];
      sum = turn ? sum + sums[tile][i / 4][i % 4] : sums[tile][i / 4][i % 4];
    }
  }
  __syncthreads();
}

// How `blocks` share `steps`. A share is at most one tile long, so it has parts of two at most.
struct Shares {
  int steps, blocks;
  __device__ int start(int block) const { return steps * block / blocks; }
  __device__ int owner(int step) const { return ((step + 1) * blocks - 1) / steps; }
};

// Posts this block's part of a tile. If it is the last, the sums in shared memory become the whole tile's.
__device__ inline bool join(float4* parts, int* finished, const Shares& shares, int block, int tile, int rows) {
  __shared__ bool last;
  const int first = shares.owner(tile * STEPS), count = shares.owner((tile + 1) * STEPS - 1) - first + 1, size = rows * HEIGHT / 4;
  const bool began_earlier = shares.start(first) < tile * STEPS;
  auto part = [&](int n) { return parts + (2 * (first + n) + (n == 0 && began_earlier)) * (ROWS * HEIGHT / 4); };
  auto sum = [](unsigned i) -> float4& { return ((float4*)shared_memory())[i / (HEIGHT / 4) * (SUM_STRIDE / 4) + i % (HEIGHT / 4)]; };
  for (int i = threadIdx.x; i < size; i += THREADS) part(block - first)[i] = sum(i);
  __syncthreads();
  if (threadIdx.x == 0) last = arrive_last(finished + tile, count);
  __syncthreads();
  if (!last) return false;
  for (int base = threadIdx.x; base < size; base += BATCH * THREADS) {
    float4 total[BATCH] = {};
    for (int n = 0; n < count; n += BATCH) {
      float4 added[BATCH][BATCH];
      UNROLLED for (int m = 0; m < BATCH; ++m) UNROLLED for (int i = 0; i < BATCH; ++i)
        added[m][i] = n + m < count && base + i * THREADS < size ? __ldcg(part(n + m) + base + i * THREADS) : float4{};
      UNROLLED for (int m = 0; m < BATCH; ++m) UNROLLED for (int i = 0; i < BATCH; ++i)
        total[i] = {total[i].x + added[m][i].x, total[i].y + added[m][i].y, total[i].z + added[m][i].z, total[i].w + added[m][i].w};
    }
    UNROLLED for (int i = 0; i < BATCH; ++i)
      if (base + i * THREADS < size) sum(base + i * THREADS) = total[i];
  }
  __syncthreads();
  return true;
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void ENTRY(
    const T* x, const unsigned char* codes, const Scale* scales, const unsigned char* zeros, const float* factors,
    const T* bias, const T* residual, const long long* /* unsorted */, const int* sorted, LORA_PARAMETERS Out* out,
    float4* parts, int* finished, int all_rows, int whole) {
  __shared__ Outputs<float> gains[HEIGHT / OUTPUTS], offsets[HEIGHT / OUTPUTS];
  __shared__ int choices[CHOSEN ? ROWS : 1];
  release_successor();
  const int down = ceil_div(all_rows, ROWS), sharer = blockIdx.x - whole;
  const Shares shares = {(down * ACROSS - whole) * STEPS, (int)gridDim.x - whole};
  const bool shared = !CHOSEN && sharer >= 0;
  int step = shared ? whole * STEPS + shares.start(sharer) : blockIdx.x * STEPS;
  const int end = shared ? whole * STEPS + shares.start(sharer + 1) : step + STEPS;

  _Pragma("unroll 1") for (; step < end; step += STEPS - step % STEPS) {
    const int tile = step / STEPS, first = (CHOSEN ? 0 : tile % down) * ROWS, n = (CHOSEN ? tile % ACROSS : tile / down) * FEATURES;
    int rows = min(all_rows - first, ROWS);
    size_t first_row = n;
    if (CHOSEN) {
      await_inputs();
      const int* listed = sorted + tile / ACROSS * (2 + ROWS);
      rows = listed[0], first_row += (size_t)listed[1] * WEIGHT_ROWS;
      if (threadIdx.x < ROWS) choices[threadIdx.x] = listed[2 + threadIdx.x] * (threadIdx.x < rows);
      if (rows == 0) return;
    }
    Pipeline pipeline({codes, scales, zeros}, first_row, N - n, step % STEPS, min(end - tile * STEPS, STEPS));
    float2 constants[ceil_div(HEIGHT, THREADS)] = {};
    UNROLLED for (int i = 0; i * THREADS < HEIGHT; ++i)
      if (const int row = i * THREADS + threadIdx.x; row < HEIGHT && pipeline.has(row))
        constants[i] = {FORMAT == FLOAT ? 1.f : factors[first_row + pipeline.matrix_row(row)], BIAS ? float(bias[n + pipeline.matrix_row(row)]) : 0.f};
    pipeline.start();
    UNROLLED for (int i = 0; i * THREADS < HEIGHT; ++i)
      if (const int row = i * THREADS + threadIdx.x; row < HEIGHT)
        ((float*)gains)[row] = constants[i].x * Weights::GAIN, ((float*)offsets)[row] = constants[i].y;
    if (CHOSEN) __syncthreads();
    await_inputs();

    sum_tile<ROWS / 8>(pipeline, x + (size_t)first * K, rows, [&](int i) { return (unsigned)choices[i] / CHOICES_PER_INPUT; });
    if (pipeline.steps < STEPS && !join(parts, finished, shares, sharer, tile - whole, rows)) continue;

    if (LORA_RANK) {  // the sums take their gains, and then their updates. A thread's rows of one sequence share B's loads
      constexpr int TOGETHER = 8;
      for (int cell = threadIdx.x; cell < ceil_div(rows, TOGETHER) * HEIGHT; cell += THREADS) {
        const int row = cell / HEIGHT * TOGETHER, column = cell % HEIGHT;
        if (!pipeline.has(column)) continue;
        float *sums = (float*)shared_memory() + row * SUM_STRIDE + column, added[TOGETHER] = {};
        Updates<TOGETHER>(LORA_ARGUMENTS, first + row, all_rows - 1).add(added, n + pipeline.matrix_row(column));
        UNROLLED for (int i = 0; i < TOGETHER; ++i) sums[i * SUM_STRIDE] = fmaf(sums[i * SUM_STRIDE], ((float*)gains)[column], added[i]);
      }
      __syncthreads();
    }

    constexpr int CELLS = FEATURES / OUTPUTS;
    for (unsigned base = threadIdx.x; base < rows * CELLS; base += BATCH * THREADS) {
      auto for_batch = [&](auto use) {
        UNROLLED for (int i = 0; i < BATCH; ++i)
          if (const int row = (base + i * THREADS) / CELLS, cell = (base + i * THREADS) % CELLS; row < rows && pipeline.has(cell * OUTPUTS))
            use(i, row, cell, (size_t)(CHOSEN ? choices[row] : first + row) * N + n + cell * OUTPUTS);
      };
      Outputs<T> carried[BATCH];
      if (RESIDUAL) for_batch([&](int i, int, int, size_t at) { carried[i] = *(const Outputs<T>*)(residual + at); });
      for_batch([&](int i, int row, int cell, size_t at) {
        const Outputs<float>* sums = (const Outputs<float>*)((const float*)shared_memory() + row * SUM_STRIDE);
        auto total = [&](int c, int j) { return fmaf(sums[c].at[j], LORA_RANK ? 1.f : gains[c].at[j], BIAS ? offsets[c].at[j] : 0.f); };
        *(Outputs<Out>*)(out + at) = narrowed<Out, OUTPUTS, Outputs<Out>>([&](int j) {
          return fmaf(activate(total(cell, j)), GATED ? total(CELLS + cell, j) : 1.f, RESIDUAL ? float(carried[i].at[j]) : 0.f);
        });
      });
    }
    __syncthreads();
  }
}
