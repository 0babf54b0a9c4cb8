// The delta rule with a decay for each key channel, over many tokens, one after another.
//
// Such a decay does not factor out of a chunk's products, as delta_chunk.cu needs. The columns of the state M are
// independent, so a block owns OWN of them for one head. SHARERS threads hold a column in registers from the first token
// to the last. TILE tokens at a time pass through shared memory, which keeps loads out of the chain between tokens.
#include "delta.cuh"

constexpr int SHARERS = 8, OWN = THREADS / SHARERS, TILE = 16;
constexpr int EACH = ceil_div(KEY_SIZE, 4 * SHARERS), RUNS = EACH * SHARERS;  // runs of four rows: a thread's, and all

STATE_KERNEL(DELTA_INPUTS, T* out, int tokens) {
  __shared__ Vector<float> queries[TILE][RUNS], keys[TILE][RUNS], fades[TILE][RUNS];
  __shared__ float values[TILE][OWN], results[TILE][OWN], strengths[TILE];
  const int first_column = blockIdx.x * OWN, head = blockIdx.y, sequence = blockIdx.z;
  const int own = threadIdx.x / SHARERS, lane = threadIdx.x % SHARERS, slot = SLOT_OF(sequence);
  auto row_of = [&](int j, int n) { return (j * SHARERS + lane) * 4 + n; };
  auto holds = [&](int j, int n) { return first_column + own < VALUE_SIZE && row_of(j, n) < KEY_SIZE; };
  state += ((size_t)(IS_PADDING(slot) ? 0 : slot) * HEADS + head) * KEY_SIZE * VALUE_SIZE + first_column + own;
  release_successor();
  await_inputs();

  const int real = count[sequence];
  float m[EACH][4];
  UNROLLED for (int j = 0; j < EACH; ++j)
    UNROLLED for (int n = 0; n < 4; ++n) m[j][n] = holds(j, n) ? state[row_of(j, n) * VALUE_SIZE] : 0.f;

  for (int base = 0; base < tokens; base += TILE) {
    const int length = min(TILE, tokens - base), row = sequence * tokens + base;
    for (int t = threadIdx.x / 32; t < length; t += THREADS / 32) {  // a warp to a token
      float *query = (float*)queries[t], *key = (float*)keys[t], *fade = (float*)fades[t];
      const int i = threadIdx.x % 32;
      stage_query_key(q, k, row + t, head, query, key);
      UNROLLED for (int j = 0; j < EACH; ++j) {
        const int channel = j * 32 + i;
        if (channel >= KEY_SIZE) query[channel] = key[channel] = fade[channel] = 0.f;
        else fade[channel] = base + t < real ? channel_fade(decay, rate, time_bias, row + t, head, channel) : 1.f;
      }
      values[t][i] = first_column + i < VALUE_SIZE ? v(row + t, head, first_column + i) : 0.f;
      if (i == 0) strengths[t] = base + t < real ? strength(beta(row + t, head)) : 0.f;
    }
    __syncthreads();

    for (int t = 0; t < length; ++t) {
      Vector<float> key[EACH];
      float recalled = 0.f, result = 0.f;
      UNROLLED for (int j = 0; j < EACH; ++j) {
        const Vector<float> fade = fades[t][j * SHARERS + lane];
        key[j] = keys[t][j * SHARERS + lane];
        UNROLLED for (int n = 0; n < 4; ++n) m[j][n] *= fade.at[n], recalled = fmaf(m[j][n], key[j].at[n], recalled);
      }
      const float delta = strengths[t] * (values[t][own] - warp_reduce<SHARERS>(recalled, Sum()));
      UNROLLED for (int j = 0; j < EACH; ++j) {
        const Vector<float> query = queries[t][j * SHARERS + lane];
        UNROLLED for (int n = 0; n < 4; ++n)
          m[j][n] = fmaf(key[j].at[n], delta, m[j][n]), result = fmaf(m[j][n], query.at[n], result);
      }
      result = warp_reduce<SHARERS>(result, Sum());
      if (lane == 0) results[t][own] = result;
    }
    __syncthreads();

    // The next tile writes `results` only after its first barrier.
    for (int i = threadIdx.x; i < length * OWN; i += THREADS)
      if (const int t = i / OWN, column = first_column + i % OWN; column < VALUE_SIZE)
        out[((size_t)(row + t) * HEADS + head) * VALUE_SIZE + column] = T(results[t][i % OWN]);
  }
  UNROLLED for (int j = 0; j < EACH; ++j)
    UNROLLED for (int n = 0; n < 4; ++n)
      if (holds(j, n) && !IS_PADDING(slot)) state[row_of(j, n) * VALUE_SIZE] = m[j][n];
}

static_assert(OWN == 32 && 4 * SHARERS == 32, "a warp stages a token's values in one pass, and its keys 32 at a time");
