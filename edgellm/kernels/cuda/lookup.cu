// Copies the rows of a table that `index` names. A row is WORDS words of 16 bytes, and blockIdx.x is the result's row.
#include "common.cuh"

#if WIDE_INDEX
using Row = long long;
#else
using Row = int;
#endif

KERNEL(const uint4* table, const Row* index, uint4* out) {
  release_successor();
  await_inputs();
  const size_t row = index[blockIdx.x];
  for (int i = threadIdx.x; i < WORDS; i += THREADS)
    out[(size_t)blockIdx.x * WORDS + i] = row < ROWS ? table[row * WORDS + i] : uint4{};
}
