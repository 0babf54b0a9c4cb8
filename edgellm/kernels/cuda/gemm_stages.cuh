// gemm.cu's pipeline: a tile of W and its rows of x pass through shared memory a step at a time, W still packed.
#pragma once
#include "matrix.cuh"

// A warp has TILES times 16 rows of W. SPLIT warps share those along K, and the others lie side by side.
constexpr int HEIGHT = WARPS / SPLIT * TILES * 16, FEATURES = HEIGHT / (1 + GATED);
// A step is DEPTH weights of each row, and a stage holds one.
constexpr int STEP_BYTES = DEPTH * BITS / 8, STEPS = ceil_div(K, DEPTH), X_BYTES = DEPTH * sizeof(T);
constexpr int STAGE = HEIGHT * STEP_BYTES + ROWS * X_BYTES;
// A piece is what a lane reads of a row of W at once. A warp has PIECES of them in each step.
constexpr int PIECE = FORMAT == FLOAT ? 16 : 8, PIECE_DEPTH = PIECE * 8 / BITS, PIECES = STEP_BYTES / (4 * PIECE * SPLIT);
// Scales are prepared once for the block, one for each UNIT along K, and for a SPAN of steps at a time.
constexpr int UNITS = DEPTH / UNIT, SPAN = SPAN_UNITS / UNITS, UNIT_STRIDE = HEIGHT + 8;
static_assert(STAGES >= 2 && SPAN >= 1);
using Weights = Unpacker<T, true>;
using Prepared = Weights::Prepared;

// Where a byte of a row lies in its stage. The rows that are read together get different banks.
__device__ inline unsigned weight_slot(unsigned row, unsigned byte) {
  return row * STEP_BYTES + (byte ^ row / max(128 / STEP_BYTES, 1) * 4 * PIECE % min(STEP_BYTES, 128));
}
__device__ inline unsigned input_slot(unsigned row, unsigned byte) {
  return HEIGHT * STEP_BYTES + row * X_BYTES + (byte ^ row % 2 * (PIECE_DEPTH == VEC ? 64 : 16));
}

// The steps [begin, end) of one tile. If it is GATED, the second half of its rows are the up rows of the first.
// Loads past those steps or past the matrix bring zeros, so they need no branch.
struct Pipeline {
  static constexpr int CELLS = STEP_BYTES / 16, X_CELLS = X_BYTES / 16;  // of 16 bytes, in a row of a stage
  const Matrix matrix;  // from the tile's first row
  const int features;   // that lie within the matrix
  const int first_k, depth, steps;
  unsigned char* const stages = shared_memory();
  Prepared* const prepared = (Prepared*)(stages + STAGES * STAGE);
  // This thread's first cell of W, and its place in a stage.
  const unsigned char* const weights = kept(matrix.from(threadIdx.x / CELLS, first_k + threadIdx.x % CELLS * RUN).codes);
  const int weights_to = kept(weight_slot(threadIdx.x / CELLS, threadIdx.x % CELLS * 16));

  __device__ Pipeline(Matrix whole, size_t first_row, int features, int begin, int end)
      : matrix{kept(whole.from(first_row, 0).codes), kept(whole.from(first_row, 0).scales), kept(whole.from(first_row, 0).zeros)},
        features(features), first_k(kept(begin * DEPTH)), depth(kept(min(end * DEPTH, K) - begin * DEPTH)), steps(end - begin) {}

  __device__ bool has(unsigned row) const { return N % FEATURES == 0 || (int)(GATED ? row % FEATURES : row) < features; }
  __device__ static unsigned matrix_row(unsigned row) { return row + (!GATED || row < FEATURES ? GATE_ROW : UP_ROW - FEATURES); }

  // All that needs no inputs.
  __device__ void start() {
    UNROLLED for (int stage = 0; stage < STAGES; ++stage) copy_weights(stage, stages + stage * STAGE);
    if (!GROUP) return;
    for (unsigned row = threadIdx.x; row < HEIGHT; row += THREADS)
      _Pragma("unroll 1") for (int k = SPAN * DEPTH; k < depth && has(row); k += (FP4 ? 32 : 16) * GROUP) {
        prefetch(matrix.from(matrix_row(row), first_k + k).scales);
        if (ZEROS) prefetch(matrix.from(matrix_row(row), first_k + k).zeros);
      }
    prepare_scales(0);
  }

  // Adds to `sums` the products with `rows` rows of x. The i-th lies `row_of(i)` rows after `x`.
  template <int COLUMNS, typename F> __device__ void multiply(float (&sums)[TILES][COLUMNS][4], const T* x, int rows, F row_of) {
    const unsigned warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const unsigned own_row = warp / SPLIT * TILES * 16 + g, first_piece = warp % SPLIT * PIECES * 4 + t;
    const int copied_row = threadIdx.x / X_CELLS, inputs_to = kept(input_slot(copied_row, threadIdx.x % X_CELLS * 16));
    const T* inputs = kept(x + first_k + threadIdx.x % X_CELLS * VEC + (CHOSEN ? 0 : copied_row * K));
    auto copy_inputs = [&](int step, unsigned char* stage) {
      const bool within = step * DEPTH + (K % DEPTH ? (int)threadIdx.x % X_CELLS * VEC : 0) < depth;
      UNROLLED for (int below = 0; below < 8 * COLUMNS; below += THREADS / X_CELLS) {
        const T* from = inputs + step * DEPTH + (size_t)(CHOSEN ? row_of(copied_row + below) : below) * K;
        copy_async(stage + inputs_to + below * X_BYTES, from, within && copied_row + below < rows);
      }
    };
    const int weights_at = kept(weight_slot(own_row, first_piece * PIECE)), inputs_at = kept(input_slot(g, first_piece * PIECE_DEPTH * sizeof(T)));
    const int scales_at = kept((UNITS > 1 ? first_piece * PIECE_DEPTH / UNIT * UNIT_STRIDE : 0) + own_row);
    uint4 codes[2 * TILES];
    Prepared scales[2 * TILES];
    auto read = [&](unsigned step, const unsigned char* stage, int piece) {
      const unsigned char* from = stage + (weights_at ^ piece * 4 * PIECE);
      const Prepared* units = prepared + scales_at + (step * UNITS % (2 * SPAN_UNITS) + piece * 4 * PIECE_DEPTH / UNIT) * UNIT_STRIDE;
      UNROLLED for (int i = 0; i < 2 * TILES; ++i) {
        const uint2 half = *(const uint2*)(from + 8 * i * STEP_BYTES);
        codes[i] = PIECE == 16 ? *(const uint4*)(from + 8 * i * STEP_BYTES) : make_uint4(half.x, half.y, 0, 0);
        if (UNITS > 1 || piece == 0) scales[i] = GROUP ? Weights::of_half(units + 8 * i, t % 2) : Weights::prepare({});
      }
    };

    UNROLLED for (int stage = 0; stage < STAGES; ++stage) copy_inputs(stage, stages + stage * STAGE), commit_copies();
    await_copies_but<STAGES - 1>();
    __syncthreads();
    read(0, stages, 0);
    _Pragma("unroll 1") for (int step = 0, offset = 0; step * DEPTH < depth; ++step) {
      if (GROUP && (step + 1u) % SPAN == 0 && (step + 1) * DEPTH < depth) prepare_scales((step + 1u) / SPAN);
      unsigned char* stage = stages + offset;
      offset = offset < (STAGES - 1) * STAGE ? offset + STAGE : 0;
      UNROLLED for (int piece = 0; piece < PIECES; ++piece) UNROLLED for (int j = 0; j < PIECE_DEPTH / VEC; ++j) {
        uint4 a[2 * TILES], b[COLUMNS];
        const unsigned char* from = stage + (inputs_at ^ (piece * 4 * PIECE_DEPTH + j * VEC) * sizeof(T));
        UNROLLED for (int c = 0; c < COLUMNS; ++c) b[c] = *(const uint4*)(from + 8 * c * X_BYTES);
        UNROLLED for (int i = 0; i < 2 * TILES; ++i) a[i] = Weights::vector(codes[i], scales[i], j);
        if (j + 1 == PIECE_DEPTH / VEC && piece + 1 < PIECES) read(step, stage, piece + 1);
        // The last of a stage is in registers now, so the MMAs below hide the barrier and the next loads.
        if (j + 1 == PIECE_DEPTH / VEC && piece + 1 == PIECES) {
          await_copies_but<STAGES - 2>();
          __syncthreads();
          read(step + 1, stages + offset, 0);
          copy_weights(step + STAGES, stage), copy_inputs(step + STAGES, stage), commit_copies();
        }
        UNROLLED for (int tile = 0; tile < TILES; ++tile) UNROLLED for (int c = 0; c < COLUMNS; ++c)
          mma_vectors<T>(sums[tile][c], a[2 * tile], a[2 * tile + 1], b[c]);
      }
    }
    await_copies();
  }

 private:
  __device__ void copy_weights(int step, unsigned char* stage) const {
    static_assert(FEATURES % (THREADS / CELLS) == 0);
    const bool within = step * DEPTH + (K % DEPTH ? (int)threadIdx.x % CELLS * RUN : 0) < depth;
    UNROLLED for (int below = 0; below < HEIGHT; below += THREADS / CELLS)
      stream_async(stage + weights_to + below * STEP_BYTES, weights + step * STEP_BYTES + (size_t)matrix_row(below) * ROW_BYTES,
                   within && has(threadIdx.x / CELLS + below % FEATURES));
  }

  // Neighbouring lanes read neighbouring scales. Two spans have room, as other warps may still be in the last one.
  __device__ void prepare_scales(unsigned span) const {
    constexpr int APART = THREADS / SPAN_UNITS;
    static_assert(FEATURES % APART == 0);
    const unsigned first = threadIdx.x / SPAN_UNITS, unit = span * SPAN_UNITS + threadIdx.x % SPAN_UNITS;
    const Matrix own = matrix.from(first, first_k + unit * UNIT);
    Scales loaded[HEIGHT / APART] = {};
    UNROLLED for (int below = 0; below < HEIGHT; below += APART)
      if (unit * UNIT < depth && has(first + below % FEATURES)) loaded[below / APART] = own.from<size_t>(matrix_row(below), 0).load_scales();
    UNROLLED for (int below = 0; below < HEIGHT; below += APART)
      (prepared + unit % (2 * SPAN_UNITS) * UNIT_STRIDE + first)[below] = Weights::prepare(loaded[below / APART]);
  }
};
