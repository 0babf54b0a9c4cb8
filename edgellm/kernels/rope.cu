// Takes q, k and v out of their projection, normalises and rotates each head, and writes k and v into their caches.
//
// One warp does one head of one token. There is little work and it lies on the path to attention, so a lane loads
// each element's RoPE partner itself: every load is then independent, and there is no exchange and no barrier.
#include "narrow.cuh"

using T = Element<DTYPE>;
using Entry = Choose<FP8, unsigned char, T>::type;
using Angle = Element<ANGLE_DTYPE>;

template <int SIZE, bool NORM, int GAIN_DTYPE, int ROTARY, typename In, typename Out>
__device__ inline void prepare(In in, int row, int head, const Element<GAIN_DTYPE>* gain, float eps, const Angle* cos,
                               const Angle* sin, Out* out, const float* factor) {
  constexpr int EACH = SIZE ? ceil_div(SIZE, 32) : 1;
  const float unit = sizeof(Out) == 1 ? *factor : 1.f;
  float result[EACH], squares = 0.f;
  UNROLLED for (int j = 0; j < EACH; ++j) {
    const int i = j * 32 + threadIdx.x % 32;
    if (i >= SIZE) continue;
    const float x = in(row, head, i);
    squares += x * x;
    result[j] = x * (GAIN_DTYPE ? float(gain[i]) : 1.f);
    if (i < ROTARY) {
      const int partner = INTERLEAVED ? i ^ 1 : i < ROTARY / 2 ? i + ROTARY / 2 : i - ROTARY / 2;
      const float other = in(row, head, partner) * (GAIN_DTYPE ? float(gain[partner]) : 1.f);
      result[j] = result[j] * float(cos[i]) + (i < partner ? -other : other) * float(sin[i]);
    }
  }
  const float scale = NORM ? rsqrtf(warp_reduce(squares, Sum()) / max(SIZE, 1) + eps) : 1.f;
  UNROLLED for (int j = 0; j < EACH; ++j) {
    const int i = j * 32 + threadIdx.x % 32;
    if (i >= SIZE) continue;
    if constexpr (sizeof(Out) == 1) out[i] = to_fp8(float(T(result[j] * scale)) / unit);
    else out[i] = T(result[j] * scale);
  }
}

#define PREPARE(PART, in, head, gain, ...) \
  prepare<PART##_SIZE, PART##_NORM, PART##_GAIN_DTYPE, PART##_ROTARY>(in, row, head, gain, PART##_EPS, cos, sin, __VA_ARGS__)

KERNEL(VIEW(Q) q, const Element<Q_GAIN_DTYPE>* q_gain, VIEW(K) k, const Element<K_GAIN_DTYPE>* k_gain, VIEW(V) v,
       const Element<V_GAIN_DTYPE>* v_gain, const Angle* cos, const Angle* sin, const int* past, Entry* keys,
       Entry* values, const float* key_factor, const float* value_factor, T* queries, int tokens) {
  const int row = blockIdx.x, sequence = row / tokens, token = row % tokens;
  const int head = blockIdx.y * (THREADS / 32) + threadIdx.x / 32;
  release_successor();
  if (threadIdx.x * 32 < Q_SIZE && Q_GAIN_DTYPE) prefetch(q_gain + threadIdx.x * 32);
  if (threadIdx.x * 32 < K_SIZE && K_GAIN_DTYPE) prefetch(k_gain + threadIdx.x * 32);
  await_inputs();
  cos += (size_t)(SHARED_ANGLES ? token : row) * ANGLES, sin += (size_t)(SHARED_ANGLES ? token : row) * ANGLES;
  auto slot = [&](int kv_head) {
    return ((size_t)sequence * K_HEADS + kv_head) * CAPACITY + (past[sequence] + token) % CAPACITY;
  };
  if (head < Q_HEADS) PREPARE(Q, q, head, q_gain, queries + ((size_t)row * Q_HEADS + head) * Q_SIZE, nullptr);
  else if (const int h = head - Q_HEADS; h < K_HEADS) PREPARE(K, k, h, k_gain, keys + slot(h) * K_SIZE, key_factor);
  else if (h < 2 * K_HEADS) PREPARE(V, v, h - K_HEADS, v_gain, values + slot(h - K_HEADS) * V_SIZE, value_factor);
}
