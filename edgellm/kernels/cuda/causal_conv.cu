// A short causal convolution of each channel, continuing from the tokens in `state`, which it updates.
//
// A thread takes one channel over TOKENS tokens and slides a window in registers; neighbouring threads take
// neighbouring channels. Only the first run of tokens reads the state, so its thread may also write it in place.
// With KEEP_HISTORY, the state has an entry for each token of each sequence, and `count` names the one to start from.
#include "common.cuh"

using T = Element<DTYPE>;

STATE_KERNEL(VIEW(X) x, const T* weight, const T* bias, T* state, const int* count, T* out, int tokens) {
  const int channel = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y * TOKENS, sequence = blockIdx.z;
  release_successor();
  const int slot = SLOT_OF(sequence), own = KEEP_HISTORY ? sequence * tokens : IS_PADDING(slot) ? 0 : slot;
  float taps[WIDTH], window[WIDTH];
  UNROLLED for (int i = 0; i < WIDTH; ++i) taps[i] = weight[min(channel, CHANNELS - 1) * WIDTH + i];
  const float offset = BIAS ? float(bias[min(channel, CHANNELS - 1)]) : 0.f;
  if (first == 0 && channel < CHANNELS)
    for (int i = 0; i < (KEEP_HISTORY ? tokens : 1) * (WIDTH - 1); ++i) prefetch(state + (size_t)(own * (WIDTH - 1) + i) * CHANNELS + channel);
  await_inputs();
  if (channel >= CHANNELS) return;
  const int real = count[sequence];
  T* entries = state + (size_t)own * (WIDTH - 1) * CHANNELS + channel;
  state = entries + (KEEP_HISTORY ? real : 0) * (WIDTH - 1) * CHANNELS;
  auto input = [&](int token) {
    return token < 0 ? float(state[(token + WIDTH - 1) * CHANNELS]) : x(sequence * tokens + token, 0, channel);
  };
  UNROLLED for (int i = 1; i < WIDTH; ++i) window[i] = input(first - WIDTH + i);
  float kept[WIDTH - 1];
  if (first == 0 && !KEEP_HISTORY) UNROLLED for (int i = 0; i < WIDTH - 1; ++i) kept[i] = input(real - (WIDTH - 1) + i);
  for (int token = first; token < min(first + TOKENS, tokens); ++token) {
    float sum = offset;
    UNROLLED for (int i = 0; i < WIDTH; ++i) {
      window[i] = i + 1 < WIDTH ? window[(i + 1) % WIDTH] : input(token);
      sum = fmaf(window[i], taps[i], sum);
      if (KEEP_HISTORY && i) entries[(token * (WIDTH - 1) + i - 1) * CHANNELS] = T(window[i]);
    }
    out[((size_t)sequence * tokens + token) * CHANNELS + channel] = T(SILU ? silu(sum) : sum);
  }
  if (first == 0 && !KEEP_HISTORY && !IS_PADDING(slot)) UNROLLED for (int i = 0; i < WIDTH - 1; ++i) state[i * CHANNELS] = T(kept[i]);
}
