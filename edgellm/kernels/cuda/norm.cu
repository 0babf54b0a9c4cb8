// out = (norm(x) * gain + shift) [* silu(gate)] [+ residual] [* factor], over rows of K.
// A warp takes a row, or else the whole block does. A row of the gate's view has HEADS of them, and the gain GAIN_ROWS.
#include "common.cuh"

constexpr int EACH = ceil_div(K, ROW_THREADS);
using Out = Element<OUT_DTYPE>;

__device__ inline float mean_of(float sum) { return (ROW_THREADS == 32 ? warp_reduce(sum, Sum()) : block_reduce(sum, Sum())) * (1.f / K); }

KERNEL(const Element<DTYPE>* x, const Element<GAIN_DTYPE>* gain, const Element<SHIFT_DTYPE>* shift, VIEW(GATE) gate,
       const Out* residual, const Out* factor, Out* out, int rows) {
  const int row = blockIdx.x * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  auto for_own = [](auto use) {
    UNROLLED for (int i = 0; i < EACH; ++i)
      if (const int k = i * ROW_THREADS + threadIdx.x % ROW_THREADS; K % ROW_THREADS == 0 || k < K) use(i, k);
  };
  release_successor();
  float own[EACH], gains[EACH], shifts[EACH], openings[EACH], carried[EACH], sum = 0.f, squares = 0.f;
  for_own([&](int i, int k) { gains[i] = GAIN_DTYPE ? float(gain[row % GAIN_ROWS * K + k]) : 1.f, shifts[i] = SHIFT_DTYPE ? float(shift[k]) : 0.f; });
  const float last_factor = FACTOR ? float(*factor) : 1.f;
  await_inputs();
  if (row >= rows) return;
  for_own([&](int i, int k) {
    sum += own[i] = x[(size_t)row * K + k];
    openings[i] = GATE_DTYPE ? silu(gate(row / HEADS, row % HEADS, k)) : 1.f;
    carried[i] = RESIDUAL ? float(residual[(size_t)row * K + k]) : 0.f;
  });
  const float centre = CENTRED ? mean_of(sum) : 0.f;
  for_own([&](int i, int) { squares = fmaf(own[i] - centre, own[i] - centre, squares); });
  const float scale = rsqrtf(mean_of(squares) + EPS);
  for_own([&](int i, int k) {
    out[(size_t)row * K + k] = Out(fmaf(fmaf((own[i] - centre) * scale, gains[i], shifts[i]), openings[i], carried[i]) * last_factor);
  });
}
