// out[r] = the sum over c of weight[r, c] y[r, c] [+ residual[r]]: the end of a mixture of experts.
// With NORMALISE, a row's weights are first divided by their sum.
#include "common.cuh"

using T = Element<DTYPE>;
struct alignas(EACH * sizeof(T)) Columns { T at[EACH]; };

KERNEL(const Columns* y, const Element<WEIGHT_DTYPE>* weights, const Columns* residual, Columns* out) {
  const size_t row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
  release_successor();
  await_inputs();
  if (column >= N / EACH) return;
  const Columns carried = RESIDUAL ? residual[row * (N / EACH) + column] : Columns();
  float sums[EACH] = {}, total = 0.f;
  UNROLLED for (int c = 0; c < CHOSEN; ++c) {
    const Columns own = y[(row * CHOSEN + c) * (N / EACH) + column];
    const float weight = weights[row * CHOSEN + c];
    UNROLLED for (int i = 0; i < EACH; ++i) sums[i] = fmaf(weight, float(own.at[i]), sums[i]);
    total += weight;
  }
  const float scale = NORMALISE ? 1.f / total : 1.f;
  out[row * (N / EACH) + column] = narrowed<T, EACH, Columns>([&](int i) { return fmaf(sums[i], scale, RESIDUAL ? float(carried.at[i]) : 0.f); });
}
