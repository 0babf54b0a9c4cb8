// What the delta rule's kernels share: their inputs, and the gates and norms applied on the way in.
#pragma once
#include "common.cuh"

using T = Element<DTYPE>;
constexpr int REPEAT = HEADS / KEY_HEADS;  // value heads that share a query and key head

#define DELTA_INPUTS                                                                                 \
  VIEW(Q) q, VIEW(K) k, VIEW(V) v, VIEW(DECAY) decay, const Element<RATE_DTYPE>* rate,               \
      const Element<TIME_BIAS_DTYPE>* time_bias, VIEW(BETA) beta, float* state, const int* count

// The logarithm of the decay: as given, or rate * softplus(given + time_bias).
struct Decay {
  float rate, time_bias;
  __device__ Decay(const Element<RATE_DTYPE>* rates, const Element<TIME_BIAS_DTYPE>* time_biases, int head)
      : rate(RATE_DTYPE ? float(rates[head]) : 1.f), time_bias(RATE_DTYPE ? float(time_biases[head]) : 0.f) {}
  __device__ float operator()(float given) const {
    return RATE_DTYPE ? rate * softplus(given + time_bias) : given;
  }
};

// With CHANNEL_DECAY, what is left of one row of the state. The rate is still the head's, and the bias is the channel's.
__device__ inline float channel_fade(VIEW(DECAY) decay, const Element<RATE_DTYPE>* rate,
                                     const Element<TIME_BIAS_DTYPE>* time_bias, int row, int head, int i) {
  const float given = decay(row, head, i);
  return expf(RATE_DTYPE ? float(rate[head]) * softplus(given + float(time_bias[head * KEY_SIZE + i])) : given);
}

__device__ inline float strength(float given) { return BETA_SIGMOID ? sigmoid(given) : given; }

// One warp writes a token's query and key, normalised and scaled, to shared memory.
__device__ inline void stage_query_key(VIEW(Q) q, VIEW(K) k, int row, int head, float* query, float* key) {
  constexpr int EACH = ceil_div(KEY_SIZE, 32);
  float a[EACH], b[EACH], aa = 0.f, bb = 0.f;
  UNROLLED for (int j = 0; j < EACH; ++j) {
    const int i = j * 32 + threadIdx.x % 32;
    a[j] = i < KEY_SIZE ? q(row, head / REPEAT, i) : 0.f, b[j] = i < KEY_SIZE ? k(row, head / REPEAT, i) : 0.f;
    aa += a[j] * a[j], bb += b[j] * b[j];
  }
  const float query_scale = rsqrtf((float)KEY_SIZE) * (L2NORM ? rsqrtf(warp_reduce(aa, Sum()) + 1e-6f) : 1.f);
  const float key_scale = L2NORM ? rsqrtf(warp_reduce(bb, Sum()) + 1e-6f) : 1.f;
  UNROLLED for (int j = 0; j < EACH; ++j)
    if (const int i = j * 32 + threadIdx.x % 32; i < KEY_SIZE) query[i] = a[j] * query_scale, key[i] = b[j] * key_scale;
}
