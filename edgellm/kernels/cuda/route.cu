// A router's top-k of its logits, or of their softmax or sigmoid. A block takes a row, and a thread an expert, whose
// place is the number of experts ahead of it. So the indices are distinct even where the logits tie or are NaN.
#include "common.cuh"

enum Squash { NONE, SOFTMAX, SIGMOID };

KERNEL(const Element<DTYPE>* logits, Element<OUT_DTYPE>* values, long long* indices) {
  __shared__ u64 keys[EXPERTS];
  const int own = threadIdx.x;
  release_successor();
  await_inputs();
  float x = own < EXPERTS ? float(logits[(size_t)blockIdx.x * EXPERTS + own]) : -INF;
  const u64 key = key_of(x, own);
  if (own < EXPERTS) keys[own] = key;
  __syncthreads();
  int place = 0;
  _Pragma("unroll 32") for (int other = 0; other < EXPERTS; ++other) place += keys[other] > key;
  const bool chosen = own < EXPERTS && place < CHOSEN;
  if (chosen) indices[(size_t)blockIdx.x * CHOSEN + place] = own;
  if (SQUASH == SIGMOID) x = sigmoid(x);
  if (SQUASH == SOFTMAX) {
    x = expf(x - block_reduce(x, Max()));
    x /= block_reduce(x, Sum());
  }
  if (chosen) values[(size_t)blockIdx.x * CHOSEN + place] = Element<OUT_DTYPE>(x);
}
