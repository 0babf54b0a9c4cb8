// attention.cu's tiles of queries, keys and values in shared memory: how they are filled, and the two matmuls.
#pragma once
#include "rope.cuh"

constexpr int VEC = Vector<T>::SIZE, RATIO = HEADS / KV_HEADS, ROWS = 16 * ROW_WARPS;
constexpr int KEY_WIDTH = round_up(KEY_SIZE, 2 * VEC), VALUE_WIDTH = round_up(VALUE_SIZE, 16 * VALUE_WARPS);
constexpr int KEY_STRIDE = KEY_WIDTH + VEC, VALUE_STRIDE = VALUE_WIDTH + VEC;  // padded against bank conflicts
constexpr int OWN_VALUES = VALUE_WIDTH / VALUE_WARPS, STAGE = KEYS * (KEY_STRIDE + VALUE_STRIDE);
constexpr int REAL_ROWS = DECODE && RATIO < ROWS ? RATIO : ROWS, HALVES = REAL_ROWS > 8 ? 2 : 1;  // of a warp's 16 rows
// A warp's part of the scores is 16 keys, over one of DEPTHS interleaved parts of the head.
constexpr int DEPTHS = ceil_div(VALUE_WARPS, KEYS / 16);

// Rows from `count` on, and columns past SIZE, become zero. The rows [own, own + owned) are left alone.
template <int COUNT, int SIZE, int WIDTH, typename E, typename F>
__device__ inline void load_tile(T* tile, int count, int own, int owned, F source) {
  constexpr int EACH = Vector<E>::SIZE;
  for_own_cells<COUNT, ceil_div(WIDTH, EACH)>([&](int row, int cell) {
    const int column = cell * EACH;
    const bool valid = row < count && (SIZE == WIDTH || column < SIZE);
    if (!PREPARES || !valid || (unsigned)(row - own) >= owned)
      copy_async(tile + row * (WIDTH + VEC) + column, source(row) + column, valid);
  });
}

// Each thread widens the codes that it copied, which lie at the start of their own place.
template <int WIDTH> __device__ inline void widen_tile(T* tile) {
  for_own_cells<KEYS, ceil_div(WIDTH, 16)>([&](int row, int cell) {
    uint4* place = (uint4*)(tile + row * (WIDTH + VEC) + cell * 16);
    const uint4 codes = *place;
    UNROLLED for (int j = 0; j < 16 / VEC; ++j) place[j] = widen_fp8<T>(codes, j);
  });
}

// Adds the products with 8 * N keys, over every EVERY-th 32 bytes of the head from the `first`.
template <int EVERY, int N>
__device__ inline void multiply_keys(float (&scores)[N][4], const T* queries, const T* keys, int first) {
  const int lane = threadIdx.x % 32;
  _Pragma("unroll 8") for (int step = 0; step < KEY_WIDTH / (2 * VEC); step += EVERY) {
    const int k = (step + first) * 2 * VEC;
    if (KEY_WIDTH % (2 * VEC * EVERY) && k >= KEY_WIDTH) break;
    unsigned a[4], b[4];
    load_matrices(a, queries + lane % 16 * KEY_STRIDE + k + lane / 16 * VEC);
    UNROLLED for (int j = 0; j < N / 2; ++j) {
      load_matrices(b, keys + (j * 16 + lane / 16 * 8 + lane % 8) * KEY_STRIDE + k + lane / 8 % 2 * VEC);
      mma<T>(scores[2 * j], a, b[0], b[1]);
      mma<T>(scores[2 * j + 1], a, b[2], b[3]);
    }
  }
}

// The warps that share 16 rows each take a part, and all get the whole.
__device__ inline void score(float (&scores)[KEYS / 8][4], const T* queries, const T* keys, float2* exchange) {
  if constexpr (VALUE_WARPS == 1) return multiply_keys<1>(scores, queries, keys, 0);
  const int warp = threadIdx.x / 32;
  auto posted = [&](int depth, int n, int half) -> float2& {
    return exchange[(((warp / VALUE_WARPS * DEPTHS + depth) * (KEYS / 8) + n) * HALVES + half) * 32 + threadIdx.x % 32];
  };
  for (int job = warp % VALUE_WARPS; job < DEPTHS * KEYS / 16; job += VALUE_WARPS) {
    float part[2][4] = {};
    multiply_keys<DEPTHS>(part, queries, keys + job / DEPTHS * 16 * KEY_STRIDE, job % DEPTHS);
    UNROLLED for (int n = 0; n < 2; ++n) UNROLLED for (int half = 0; half < HALVES; ++half)
      posted(job % DEPTHS, job / DEPTHS * 2 + n, half) = {part[n][2 * half], part[n][2 * half + 1]};
  }
  __syncthreads();
  UNROLLED for (int i = 0; i < DEPTHS * KEYS / 8; ++i) UNROLLED for (int half = 0; half < HALVES; ++half) {
    const float2 pair = posted(i % DEPTHS, i / DEPTHS, half);
    scores[i / DEPTHS][2 * half] += pair.x, scores[i / DEPTHS][2 * half + 1] += pair.y;
  }
}

template <typename E>
__device__ inline void multiply_values(float (&sums)[OWN_VALUES / 8][4], float (&p)[KEYS / 8][4], const E* values) {
  const int lane = threadIdx.x % 32;
  if constexpr (sizeof(E) == 2) {
    auto pack = [](const float* pair) { return E::pair(pair[0], pair[1]); };
    UNROLLED for (int j = 0; j < KEYS / 16; ++j) {
      const unsigned a[4] = {pack(p[2 * j]), pack(p[2 * j] + 2), pack(p[2 * j + 1]), pack(p[2 * j + 1] + 2)};
      UNROLLED for (int n = 0; n < OWN_VALUES / 16; ++n) {
        unsigned b[4];
        load_matrices_transposed(b, values + (j * 16 + lane % 16) * VALUE_STRIDE + n * 16 + lane / 16 * 8);
        mma<E>(sums[2 * n], a, b[0], b[1]);
        mma<E>(sums[2 * n + 1], a, b[2], b[3]);
      }
    }
  } else {
    UNROLLED for (int j = 0; j < KEYS / 8; ++j) {
      const unsigned a[4] = {__float_as_uint(p[j][0]), __float_as_uint(p[j][2]), __float_as_uint(p[j][1]),
                             __float_as_uint(p[j][3])};
      const E* pair = values + (j * 8 + lane % 4 * 2) * VALUE_STRIDE + lane / 4;
      UNROLLED for (int n = 0; n < OWN_VALUES / 8; ++n)
        mma<E>(sums[n], a, __float_as_uint(pair[n * 8]), __float_as_uint(pair[VALUE_STRIDE + n * 8]));
    }
  }
}
