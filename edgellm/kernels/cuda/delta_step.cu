// One token of the gated delta rule, with the gates before it and the gated norm after it.
//
// A block owns one head's state M[KEY_SIZE][VALUE_SIZE] and holds it in registers, so it is read once and written
// once. A thread has four columns of every BANDS-th row. With d the decay,
//   delta = beta (v - d Mᵀk),   out = d Mᵀq + (q·k) delta,   M' = d M + k deltaᵀ,
// so both products are taken with the old state, and one reduction over rows serves both. With CHANNEL_DECAY
// each row has a decay of its own. M is then faded first, and d is 1.
//
// With KEEP_HISTORY it takes TOKENS tokens of each sequence in turn, and leaves the state after each in an entry of its
// own. `count` then names the entry to start from. Sums are spelled with fmaf so that both forms round alike.
#include "delta.cuh"

constexpr int COLUMNS = VALUE_SIZE / 4, BANDS = THREADS / COLUMNS, EACH = ceil_div(KEY_SIZE, BANDS);

STATE_KERNEL(DELTA_INPUTS, VIEW(GATE) gate, const Element<GAIN_DTYPE>* gain, T* out) {
  __shared__ float queries[TOKENS][KEY_SIZE], keys[TOKENS][KEY_SIZE], delta[VALUE_SIZE];
  __shared__ float by_key[BANDS][VALUE_SIZE], by_query[BANDS][VALUE_SIZE];
#if CHANNEL_DECAY
  __shared__ float fades[TOKENS][KEY_SIZE];
#endif
  const int head = blockIdx.x, sequence = blockIdx.y, band = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS * 4;
  auto entry = [&](int n) { return state + ((size_t)n * HEADS + head) * KEY_SIZE * VALUE_SIZE; };
  release_successor();
  const int slot = SLOT_OF(sequence), own_entry = (IS_PADDING(slot) ? 0 : slot) * TOKENS, first_row = sequence * TOKENS;
  const float* likely = entry(own_entry + (KEEP_HISTORY ? min(max(((volatile const int*)count)[sequence], 0), TOKENS - 1) : 0));  // only a hint
  for (int i = threadIdx.x * 32; i < KEY_SIZE * VALUE_SIZE; i += THREADS * 32) prefetch(likely + i);
  if (RATE_DTYPE && threadIdx.x == 0) prefetch(rate + head), prefetch(time_bias + head);
  if (GATED && threadIdx.x < VALUE_SIZE) prefetch(gain + threadIdx.x);
  await_inputs();

  auto row_of = [&](int j) { return band < BANDS ? j * BANDS + band : KEY_SIZE; };
  const float* start = entry(own_entry + (KEEP_HISTORY ? count[sequence] : 0));
  Vector<float> m[EACH];
  UNROLLED for (int j = 0; j < EACH; ++j)
    if (row_of(j) < KEY_SIZE) m[j] = *(const Vector<float>*)(start + row_of(j) * VALUE_SIZE + column);
  // Every load goes out before any is used.
  const bool real = KEEP_HISTORY || count[sequence] > 0, finisher = threadIdx.x < VALUE_SIZE;
  const int own = min(threadIdx.x, VALUE_SIZE - 1);
  const float own_gain = GATED ? float(gain[own]) : 1.f;
  const Decay log_decay(rate, time_bias, head);
  float decays[TOKENS], strengths[TOKENS], values[TOKENS], openings[TOKENS];
  UNROLLED for (int token = 0; token < TOKENS; ++token) {
    const int row = first_row + token;
    decays[token] = decay(row, head), strengths[token] = beta(row, head);
    values[token] = v(row, head, own), openings[token] = GATED ? gate(row, head, own) : 1.f;
  }
  if (const int token = (THREADS - 1 - threadIdx.x) / 32; token < TOKENS)
    stage_query_key(q, k, first_row + token, head, queries[token], keys[token]);
#if CHANNEL_DECAY
  for (int i = threadIdx.x; i < TOKENS * KEY_SIZE; i += THREADS) {
    const int token = i / KEY_SIZE, channel = i % KEY_SIZE;
    fades[token][channel] = real ? channel_fade(decay, rate, time_bias, first_row + token, head, channel) : 1.f;
  }
#endif
  UNROLLED for (int token = 0; token < TOKENS; ++token) {
    decays[token] = real && !CHANNEL_DECAY ? expf(log_decay(decays[token])) : 1.f;
    if (!finisher) continue;
    strengths[token] = real ? strength(strengths[token]) : 0.f;
    if (GATED) openings[token] = (GATE_SIGMOID ? sigmoid(openings[token]) : silu(openings[token])) * own_gain;
  }
  __syncthreads();

  UNROLLED for (int token = 0; token < TOKENS; ++token) {
    const float *query = queries[token], *key = keys[token], d = decays[token];
    float with_key[4] = {}, with_query[4] = {}, overlap = 0.f;
#if CHANNEL_DECAY
    UNROLLED for (int j = 0; j < EACH; ++j)
      if (row_of(j) < KEY_SIZE) UNROLLED for (int c = 0; c < 4; ++c) m[j].at[c] *= fades[token][row_of(j)];
#endif
    UNROLLED for (int j = 0; j < EACH; ++j)
      if (row_of(j) < KEY_SIZE) UNROLLED for (int c = 0; c < 4; ++c) {
        with_key[c] = fmaf(m[j].at[c], key[row_of(j)], with_key[c]);
        with_query[c] = fmaf(m[j].at[c], query[row_of(j)], with_query[c]);
      }
    if (band < BANDS) UNROLLED for (int c = 0; c < 4; ++c)
      by_key[band][column + c] = with_key[c], by_query[band][column + c] = with_query[c];
    for (int i = threadIdx.x % 32; i < KEY_SIZE; i += 32) overlap = fmaf(query[i], key[i], overlap);
    overlap = warp_reduce(overlap, Sum());
    __syncthreads();

    float result = 0.f;
    if (finisher) {
      float recalled = 0.f;
      for (int i = 0; i < BANDS; ++i) recalled += by_key[i][threadIdx.x], result += by_query[i][threadIdx.x];
      delta[threadIdx.x] = strengths[token] * fmaf(-d, recalled, values[token]);
      result = fmaf(d, result, overlap * delta[threadIdx.x]);
    }
    const float squares = block_reduce(result * result, Sum());  // its barrier also publishes `delta`
    if (GATED) result *= rsqrtf(squares / VALUE_SIZE + EPS) * openings[token];
    if (finisher) out[((size_t)(first_row + token) * HEADS + head) * VALUE_SIZE + threadIdx.x] = T(result);

    UNROLLED for (int j = 0; j < EACH; ++j)
      if (row_of(j) < KEY_SIZE) {
        UNROLLED for (int c = 0; c < 4; ++c) m[j].at[c] = fmaf(d, m[j].at[c], key[row_of(j)] * delta[column + c]);
        if (!IS_PADDING(slot)) *(Vector<float>*)(entry(own_entry + token) + row_of(j) * VALUE_SIZE + column) = m[j];
      }
  }
}
