// The selective scan of Mamba 1 and 2, for any number of tokens, with its step size, its skip and its gate.
//
// A channel is one element of one head. SHARERS threads hold its STATE_SIZE values in registers from the first token to
// the last, so the state is read once and written once. A block's channels are of one group, and so share b and c.
// TILE tokens at a time pass through shared memory, which keeps loads out of the chain from one token to the next.
//
// With KEEP_HISTORY the state after each token gets an entry of its own, and `count` names the one to start from. Sums
// are spelled with fmaf so that every form rounds alike.
#include "common.cuh"

using T = Element<DTYPE>;
constexpr int CHANNELS = HEADS * HEAD_SIZE, GROUP_CHANNELS = CHANNELS / GROUPS, OWN = THREADS / SHARERS;
constexpr int EACH = ceil_div(STATE_SIZE, 4 * SHARERS);  // runs of four values in a thread

STATE_KERNEL(VIEW(X) x, VIEW(STEP) step, VIEW(B) b, VIEW(C) c, VIEW(GATE) gate, const float* rate, const float* bias,
             const float* skip, float* state, const int* count, T* out, int tokens) {
  __shared__ Vector<float> bs[TILE][STATE_SIZE / 4], cs[TILE][STATE_SIZE / 4];
  __shared__ float fades[TILE][OWN], drives[TILE][OWN], results[TILE][OWN];  // with RATES, a fade is the step size
  const int group = blockIdx.y, sequence = blockIdx.z, own = threadIdx.x / SHARERS, lane = threadIdx.x % SHARERS;
  auto exists = [&](int i) { return blockIdx.x * OWN + i < GROUP_CHANNELS; };
  auto channel_of = [&](int i) { return group * GROUP_CHANNELS + min((int)blockIdx.x * OWN + i, GROUP_CHANNELS - 1); };
  auto run_of = [&](int j) { return j * SHARERS + lane; };
  auto holds = [&](int j) { return run_of(j) < STATE_SIZE / 4; };
  release_successor();
  const int slot = SLOT_OF(sequence), first_entry = KEEP_HISTORY ? sequence * tokens : IS_PADDING(slot) ? 0 : slot;
  auto entry = [&](int n) { return (Vector<float>*)(state + ((size_t)(first_entry + n) * CHANNELS + channel_of(own)) * STATE_SIZE); };
  if (!KEEP_HISTORY) UNROLLED for (int j = 0; j < EACH; ++j) if (holds(j)) prefetch(entry(0) + run_of(j));
  await_inputs();

  const int real = KEEP_HISTORY ? tokens : count[sequence];
  Vector<float> held[EACH] = {}, rates[EACH] = {};
  UNROLLED for (int j = 0; j < EACH; ++j) if (holds(j) && exists(own)) {
    held[j] = entry(KEEP_HISTORY ? count[sequence] : 0)[run_of(j)];
    if (RATES) rates[j] = ((const Vector<float>*)(rate + (size_t)(channel_of(own) / HEAD_SIZE) * STATE_SIZE))[run_of(j)];
  }
  auto keep = [&](int n) {
    UNROLLED for (int j = 0; j < EACH; ++j) if (holds(j) && exists(own) && !IS_PADDING(slot)) entry(n)[run_of(j)] = held[j];
  };

  for (int base = 0; base < tokens; base += TILE) {
    const int length = min(TILE, tokens - base), row = sequence * tokens + base;
    for (int i = threadIdx.x; i < length * STATE_SIZE; i += THREADS) {
      const int t = i / STATE_SIZE, n = i % STATE_SIZE;
      bs[t][n / 4].at[n % 4] = b(row + t, group, n), cs[t][n / 4].at[n % 4] = c(row + t, group, n);
    }
    for (int i = threadIdx.x; i < length * OWN; i += THREADS) {
      const int t = i / OWN, head = channel_of(i % OWN) / HEAD_SIZE;
      const float given = step(row + t, head) + bias[head], input = x(row + t, head, channel_of(i % OWN) % HEAD_SIZE);
      const float size = base + t < real ? fminf(fmaxf(softplus(given), LOW), HIGH) : 0.f;
      fades[t][i % OWN] = RATES ? size : expf(size * rate[head]);
      drives[t][i % OWN] = size * input, results[t][i % OWN] = skip[head] * input;
    }
    __syncthreads();

    for (int t = 0; t < length; ++t) {
      const float fade = fades[t][own], drive = drives[t][own];
      float sum = 0.f;
      UNROLLED for (int j = 0; j < EACH; ++j) if (holds(j)) {
        const Vector<float> written = bs[t][run_of(j)], read = cs[t][run_of(j)];
        UNROLLED for (int n = 0; n < 4; ++n) {
          held[j].at[n] = fmaf(RATES ? expf(fade * rates[j].at[n]) : fade, held[j].at[n], drive * written.at[n]);
          sum = fmaf(held[j].at[n], read.at[n], sum);
        }
      }
      sum = warp_reduce<SHARERS>(sum, Sum());
      if (lane == 0) results[t][own] += sum;
      if (KEEP_HISTORY) keep(base + t);
    }
    __syncthreads();

    // A thread reads the very results that it writes first in the next tile, so no barrier has to follow.
    for (int i = threadIdx.x; i < length * OWN; i += THREADS) {
      const int t = i / OWN, channel = channel_of(i % OWN);
      const float opening = GATE_DTYPE ? silu(gate(row + t, channel / HEAD_SIZE, channel % HEAD_SIZE)) : 1.f;
      if (exists(i % OWN)) out[(size_t)(row + t) * CHANNELS + channel] = T(results[t][i % OWN] * opening);
    }
  }
  if (!KEEP_HISTORY) keep(0);
}
