// One token of the gated delta rule, with the gates before it and the gated norm after it.
//
// A block owns one head's state M[KEY_SIZE][VALUE_SIZE] and holds it in registers, so it is read once and written
// once. A thread has four columns of every BANDS-th row. With d the decay,
//   delta = beta (v - d Mᵀk),   out = d Mᵀq + (q·k) delta,   M' = d M + k deltaᵀ,
// so both products are taken with the old state, and one reduction over rows serves both.
#include "delta.cuh"

constexpr int COLUMNS = VALUE_SIZE / 4, BANDS = THREADS / COLUMNS, EACH = ceil_div(KEY_SIZE, BANDS);

KERNEL(DELTA_INPUTS, VIEW(GATE) gate, const Element<GAIN_DTYPE>* gain, T* out) {
  __shared__ float query[KEY_SIZE], key[KEY_SIZE], delta[VALUE_SIZE], by_key[BANDS][VALUE_SIZE], by_query[BANDS][VALUE_SIZE];
  const int head = blockIdx.x, sequence = blockIdx.y, band = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS * 4;
  state += ((size_t)sequence * HEADS + head) * KEY_SIZE * VALUE_SIZE;
  release_successor();
  for (int i = threadIdx.x * 32; i < KEY_SIZE * VALUE_SIZE; i += THREADS * 32) prefetch(state + i);
  await_inputs();

  auto row_of = [&](int j) { return band < BANDS ? j * BANDS + band : KEY_SIZE; };
  Vector<float> m[EACH];
  UNROLLED for (int j = 0; j < EACH; ++j)
    if (row_of(j) < KEY_SIZE) m[j] = *(const Vector<float>*)(state + row_of(j) * VALUE_SIZE + column);
  const bool real = count[sequence] > 0, finisher = threadIdx.x < VALUE_SIZE;
  const float d = real ? expf(log_decay(decay(sequence, head), rate, time_bias, head)) : 1.f;
  const float b = real ? strength(beta(sequence, head)) : 0.f;
  const float value = finisher ? v(sequence, head, threadIdx.x) : 0.f;
  const float opening = GATED && finisher ? silu(gate(sequence, head, threadIdx.x)) * float(gain[threadIdx.x]) : 1.f;
  if (threadIdx.x < 32) stage_query_key(q, k, sequence, head, query, key);
  __syncthreads();

  float with_key[4] = {}, with_query[4] = {}, overlap = 0.f;
  UNROLLED for (int j = 0; j < EACH; ++j)
    if (row_of(j) < KEY_SIZE) UNROLLED for (int c = 0; c < 4; ++c)
      with_key[c] += m[j].at[c] * key[row_of(j)], with_query[c] += m[j].at[c] * query[row_of(j)];
  if (band < BANDS) UNROLLED for (int c = 0; c < 4; ++c)
    by_key[band][column + c] = with_key[c], by_query[band][column + c] = with_query[c];
  for (int i = threadIdx.x % 32; i < KEY_SIZE; i += 32) overlap += query[i] * key[i];
  overlap = warp_reduce(overlap, Sum());
  __syncthreads();

  float result = 0.f;
  if (finisher) {
    float recalled = 0.f;
    for (int i = 0; i < BANDS; ++i) recalled += by_key[i][threadIdx.x], result += by_query[i][threadIdx.x];
    delta[threadIdx.x] = b * (value - d * recalled);
    result = d * result + overlap * delta[threadIdx.x];
  }
  const float squares = block_reduce(result * result, Sum());  // its barrier also publishes `delta`
  if (GATED) result *= rsqrtf(squares / VALUE_SIZE + EPS) * opening;
  if (finisher) out[((size_t)sequence * HEADS + head) * VALUE_SIZE + threadIdx.x] = T(result);
  UNROLLED for (int j = 0; j < EACH; ++j)
    if (row_of(j) < KEY_SIZE) {
      UNROLLED for (int c = 0; c < 4; ++c) m[j].at[c] = d * m[j].at[c] + key[row_of(j)] * delta[column + c];
      *(Vector<float>*)(state + row_of(j) * VALUE_SIZE + column) = m[j];
    }
}
