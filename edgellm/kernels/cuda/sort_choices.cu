// Sorts the rows' choices by expert, into gemm.cu's tiles. A tile is its count, its expert, and up to ROWS choices.
// Those that are not needed come last, with a count of 0. One block does it all. A choice's place among its expert's is
// arbitrary, which changes no result.
#include "common.cuh"

KERNEL(const long long* expert, int* sorted, int choices, int tiles) {
  // The compiler reads `counts` four at a time, which must not reach into `starts` while that is being written.
  __shared__ int counts[round_up(EXPERTS, 8)], starts[EXPERTS + 1];
  release_successor();
  for (int e = threadIdx.x; e < EXPERTS; e += THREADS) counts[e] = 0;
  __syncthreads();
  await_inputs();
  _Pragma("unroll 4") for (int choice = threadIdx.x; choice < choices; choice += THREADS) atomicAdd(counts + expert[choice], 1);
  __syncthreads();
  for (int e = threadIdx.x; e <= EXPERTS; e += THREADS) {
    int tile = 0;
    _Pragma("unroll 8") for (int before = 0; before < e; ++before) tile += ((unsigned)counts[before] + ROWS - 1) / ROWS;
    starts[e] = tile;
    for (int left = e < EXPERTS ? counts[e] : 0; left > 0; left -= ROWS, ++tile)
      sorted[tile * (2 + ROWS)] = min(left, ROWS), sorted[tile * (2 + ROWS) + 1] = e;
  }
  __syncthreads();
  for (int tile = starts[EXPERTS] + threadIdx.x; tile < tiles; tile += THREADS) sorted[tile * (2 + ROWS)] = sorted[tile * (2 + ROWS) + 1] = 0;
  _Pragma("unroll 4") for (int choice = threadIdx.x; choice < choices; choice += THREADS) {
    const int e = expert[choice], place = atomicAdd(counts + e, -1) - 1;
    sorted[(starts[e] + place / ROWS) * (2 + ROWS) + 2 + place % ROWS] = choice;
  }
}
