// out = activation(norm(x) Wᵀ + bias [+ a LoRA update]) [* its gated half] [+ residual], for 1 to 8 rows of x.
//
// The time goes in reading W, so the layout serves that. W is the tensor cores' 16-row operand, and x their 8 columns.
// A tile is 16 rows of W, or 8 gate rows over their 8 up rows, or 8 rows alone. The four lanes of a quad take
// neighbouring runs, which make a step, and SPLIT warps share a tile's steps. Each lane keeps UNROLL steps in flight,
// the first from before the previous kernel has finished. Blocks loop over tiles, so x is staged once a block.
// The order of the sums does not depend on the number of rows, so a row's result does not either.
//
// With CHOSEN experts, blockIdx.y is one row's choice of one expert, and only that expert's matrix is read.
#include "lora_expand.cuh"
#include "staging.cuh"

constexpr int STEP = 4 * RUN, TILES = WARPS / SPLIT, HALVES = GATED || TILE == 16 ? 2 : 1;
constexpr bool CONTIGUOUS = FORMAT == FLOAT;  // a warp's steps in a batch; otherwise the warps take turns
constexpr int BATCHES = ceil_div(K, STEP * SPLIT * UNROLL), APART = CONTIGUOUS ? STEP : SPLIT * STEP;
constexpr bool EVEN = K == BATCHES * STEP * SPLIT * UNROLL;
// Whether a lane's runs, with their scales, lie at constant distances. A batch's addresses are then worked out once.
constexpr bool REGULAR = K % STEP == 0 && APART % (GROUP ? GROUP : 1) == 0;
constexpr bool SCALE_SUMS = !FP4 && GROUP && GROUP % STEP == 0;
constexpr bool CROSSED = FP4 && sizeof(T) == 2;
using Weights = Unpacker<T, !SCALE_SUMS, CROSSED>;

struct Run {
  uint4 codes;
  Scales scales;
};

// What turns a sum into an output. It is loaded a tile ahead.
struct Finish {
  float factor[1 + GATED], update[1 + GATED];
  T bias[1 + GATED], residual;
};

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void ENTRY(
    const T* x, const unsigned char* codes, const Scale* scales, const unsigned char* zeros, const float* factors,
    const T* bias, const Gain* gain, const Shift* shift, const T* residual, const long long* expert,
    LORA_PARAMETERS Element<OUT_DTYPE>* out, int rows) {
  __shared__ float partial[2][WARPS][ROWS][8 * HALVES], moments[2][ROWS][ROW_WARPS];
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const Matrix matrix = {codes, scales, zeros};
  size_t first_row = 0;
  release_successor();
  Staged staged(gain, shift, moments);
  if (CHOSEN) {
    await_inputs();
    first_row = (size_t)expert[blockIdx.y] * WEIGHT_ROWS;
    x += (size_t)(blockIdx.y / CHOICES_PER_INPUT) * K;
    out += (size_t)blockIdx.y * N;
  }

  auto step_of = [&](int batch, int u) { return (batch * UNROLL * SPLIT + warp % SPLIT * (CONTIGUOUS ? UNROLL : 1)) * STEP + u * APART; };
  Run w[UNROLL][HALVES] = {};  // one that is not loaded is stale, and its sums are dropped
  auto fetcher = [&](int group, int batch) {
    const int n = (group * TILES + warp / SPLIT) * TILE + g, step = step_of(batch, 0), k = step + t * RUN;
    return [=, &w, first = matrix.from(first_row + n, REGULAR ? k : 0)](int u) {
      UNROLLED for (int half = 0; half < HALVES; ++half) {
        const int below = GATED ? 0 : 8 * half, along = u * APART;
        const Matrix at = first.from<size_t>(below + (half ? UP_ROW : GATE_ROW), REGULAR ? along : min(k + along, K - RUN));
        if (n + below < N && (EVEN || step + along < K)) w[u][half] = {load_weights(at.codes), at.load_scales()};
      }
    };
  };
  UNROLLED for (int u = 0; u < UNROLL; ++u) fetcher(blockIdx.x, 0)(u);

  // The output that this thread finishes in each group of tiles.
  const int own_tile = threadIdx.x / (TILE * ROWS), own_row = threadIdx.x / TILE % ROWS, own_column = threadIdx.x % TILE;
  auto own_n = [&](int group) {
    return own_tile < TILES && own_row < rows ? (group * TILES + own_tile) * TILE + own_column : N;
  };
  Finish finish;
  auto load_constants = [&](int n) {
    if (n < N) UNROLLED for (int m = 0; m <= GATED; ++m) {
      finish.factor[m] = FORMAT == FLOAT ? 1.f : factors[first_row + n + (m ? UP_ROW : GATE_ROW)];
      if (BIAS) finish.bias[m] = bias[n + (m ? UP_ROW : GATE_ROW)];
    }
  };
  auto load_residual = [&](int n) {
    if (RESIDUAL && n < N) finish.residual = residual[(size_t)own_row * N + n];
  };
  // B's rows go to L2 while the tile before is multiplied, and the update is then worked out a tile ahead too.
  const Updates<1> updates(LORA_ARGUMENTS, own_row, rows - 1);
  auto fetch_update = [&](int n) {
    if (LORA_RANK && n < N) UNROLLED for (int m = 0; m <= GATED; ++m) updates.fetch(n + (m ? UP_ROW : GATE_ROW));
  };
  auto load_update = [&](int n) {
    if (LORA_RANK && n < N) UNROLLED for (int m = 0; m <= GATED; ++m) updates.add(&(finish.update[m] = 0.f), n + (m ? UP_ROW : GATE_ROW));
  };
  load_constants(own_n(blockIdx.x)), fetch_update(own_n(blockIdx.x));
  await_inputs();
  load_residual(own_n(blockIdx.x));
  auto arranged = [](uint4 v) { return CROSSED ? crossed(v) : v; };
  if (STAGED_STRIDE) staged.start(x, rows);
  load_update(own_n(blockIdx.x));
  if (STAGED_STRIDE) staged.finish(rows, [&](uint4& v) { if (CROSSED) v = crossed(v); });
  const float late_scale = staged.late_scale(own_row);
  // Columns past `rows` repeat the last one, and are dropped.
  const int column = min(g, rows - 1);
  auto input = [&](int k) {
    if (K % STEP && k >= K) return make_uint4(0, 0, 0, 0);
    return STAGED_STRIDE ? (const uint4&)staged.at(column, k) : arranged(*(const uint4*)(x + (size_t)column * K + k));
  };

  for (int group = blockIdx.x, turn = 0; group * TILES * TILE < N; group += gridDim.x, turn ^= 1) {
    float sums[2][4] = {};  // two chains, so that an MMA need not wait for the one before
    fetch_update(own_n(group + gridDim.x));
    _Pragma("unroll 1") for (int batch = 0; batch < BATCHES; ++batch) {
      const bool last = batch == BATCHES - 1;
      const auto fetch = fetcher(last ? group + gridDim.x : group, last ? 0 : batch + 1);
      UNROLLED for (int u = 0; u < UNROLL; ++u) {
        if (const int k = step_of(batch, u); EVEN || k < K) {
          auto vector = [&](int half, int j) {
            const Run& run = w[u][half % HALVES];
            return half < HALVES ? Weights::vector(run.codes, Weights::prepare(run.scales), j) : make_uint4(0, 0, 0, 0);
          };
          float part[4] = {};
          UNROLLED for (int j = 0; j < RUN / VEC; ++j)
            mma_vectors<T>(SCALE_SUMS ? part : sums[j % 2], vector(0, j), vector(1, j), input(k + t * RUN + j * VEC));
          if (SCALE_SUMS) UNROLLED for (int i = 0; i < 2 * HALVES; ++i) sums[0][i] = fmaf(part[i], w[u][i / 2].scales.scale(), sums[0][i]);
        }
        fetch(u);
      }
    }
    UNROLLED for (int i = 0; i < 2 * HALVES; ++i)
      if (const int row = 2 * t + i % 2; row < ROWS) partial[turn][warp][row][g + i / 2 * 8] = sums[0][i] + sums[1][i];
    __syncthreads();
    if (const int n = own_n(group); n < N) {
      float total[1 + GATED] = {};
      UNROLLED for (int m = 0; m <= GATED; ++m) {
        UNROLLED for (int s = 0; s < SPLIT; ++s) total[m] += partial[turn][own_tile * SPLIT + s][own_row][own_column + 8 * m];
        total[m] = fmaf(total[m] * late_scale, finish.factor[m] * Weights::GAIN, BIAS ? float(finish.bias[m]) : 0.f);
        if (LORA_RANK) total[m] += finish.update[m];
      }
      const float carried = RESIDUAL ? float(finish.residual) : 0.f;
      out[(size_t)own_row * N + n] = Element<OUT_DTYPE>(fmaf(activate(total[0]), GATED ? total[GATED] : 1.f, carried));
    }
    load_constants(own_n(group + gridDim.x)), load_residual(own_n(group + gridDim.x)), load_update(own_n(group + gridDim.x));
  }
}
