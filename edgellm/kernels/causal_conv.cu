// A short causal convolution of each channel, continuing from the tokens in `state`, which it updates.
//
// A thread takes one channel over TOKENS tokens and slides a window in registers; neighbouring threads take
// neighbouring channels. Only the first run of tokens reads the state, so its thread may also write it in place.
// With a TRAIL, the state has a slot for each token, and `count` names the one to start from.
#include "common.cuh"

using T = Element<DTYPE>;

KERNEL(VIEW(X) x, const T* weight, const T* bias, T* state, const int* count, T* out, int tokens) {
  const int channel = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y * TOKENS, sequence = blockIdx.z;
  release_successor();
  float taps[WIDTH], window[WIDTH];
  UNROLLED for (int i = 0; i < WIDTH; ++i) taps[i] = weight[min(channel, CHANNELS - 1) * WIDTH + i];
  await_inputs();
  if (channel >= CHANNELS) return;
  T* slots = state + channel;
  state = slots + (size_t)(TRAIL ? *count : sequence) * (WIDTH - 1) * CHANNELS;
  auto history = [&](int token) {
    return token < 0 ? float(state[(token + WIDTH - 1) * CHANNELS]) : x(sequence * tokens + token, 0, channel);
  };
  UNROLLED for (int i = 1; i < WIDTH; ++i) window[i] = history(first - WIDTH + i);
  for (int token = first; token < min(first + TOKENS, tokens); ++token) {
    float sum = BIAS ? float(bias[channel]) : 0.f;
    UNROLLED for (int i = 0; i < WIDTH; ++i) {
      window[i] = i + 1 < WIDTH ? window[(i + 1) % WIDTH] : history(token);
      sum = fmaf(window[i], taps[i], sum);
      if (TRAIL && i) slots[(token * (WIDTH - 1) + i - 1) * CHANNELS] = T(window[i]);
    }
    out[((size_t)sequence * tokens + token) * CHANNELS + channel] = T(SILU ? silu(sum) : sum);
  }
  // Entry i is read from no earlier an entry than i, so going upward is safe in place.
  if (first == 0 && !TRAIL)
    UNROLLED for (int i = 0; i < WIDTH - 1; ++i) state[i * CHANNELS] = T(history(count[sequence] - (WIDTH - 1) + i));
}
