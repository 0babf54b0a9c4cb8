// Fills a weight with uniform noise in (-bound, bound). Each element is a function of the key and its index alone.
#include "common.cuh"

KERNEL(Element<DTYPE>* out, u64 count, unsigned key, float bound) {
  for (u64 i = (u64)blockIdx.x * THREADS + threadIdx.x; i < count; i += (u64)gridDim.x * THREADS)
    out[i] = Element<DTYPE>((2.f * uniform(key, (unsigned)i) - 1.f) * bound);
}
