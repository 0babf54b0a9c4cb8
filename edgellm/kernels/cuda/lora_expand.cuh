// The second half of a LoRA update, which gemv.cu and gemm.cu add to their sums before the activation.
//
// Output n of a row gains B[entry - 1][n] · shrunk[row][n's projection], where `entry` is that of the row's sequence.
// A kernel with no LORA_RANK has neither the parameters nor the code.
#pragma once
#include "matrix.cuh"

#ifdef LORA_RANK
#define LORA_PARAMETERS const float *shrunk, const T *lora_b, const int *adapter,
#define LORA_ARGUMENTS shrunk, lora_b, adapter

// For COUNT rows from `first`. Those past `last` repeat it.
template <int COUNT> struct Updates {
  const float* shrunk;  // zeros, in a row with no adapter
  const T* table;
  int rows[COUNT], entries[COUNT], any = 0;

  // `adapter` is uploaded, never a kernel's result, so this may come before `await_inputs`.
  __device__ Updates(const float* shrunk, const T* table, const int* adapter, int first, int last) : shrunk(shrunk), table(table) {
    UNROLLED for (int i = 0; i < COUNT; ++i) {
      rows[i] = min(first + i, last);
      any |= entries[i] = adapter[LORA_TOKENS ? rows[i] / max(LORA_TOKENS, 1) : 0];
    }
  }

  __device__ const T* b(int i, int n) const { return table + (size_t)(max(entries[i] - 1, 0) * WEIGHT_ROWS + n) * LORA_RANK; }

  __device__ void fetch(int n) const {
    if (any) UNROLLED for (int r = 0; r < LORA_RANK; r += 4 * VEC) prefetch(b(0, n) + r);
  }

  // Adds to sums[i] the update of row i's output n.
  __device__ void add(float* sums, int n) const {
    if (!any) return;
    const int part = (n >= LORA_START1) + (n >= LORA_START2) + (n >= LORA_START3) + (n >= LORA_START4) + (n >= LORA_START5) +
                     (n >= LORA_START6) + (n >= LORA_START7);
    _Pragma("unroll 2") for (int r = 0; r < LORA_RANK; r += VEC) UNROLLED for (int i = 0; i < COUNT; ++i) {
      const Vector<T> weights = *(const Vector<T>*)(b(i, n) + r);
      UNROLLED for (int j = 0; j < VEC; j += 4) {
        const Vector<float> inputs = *(const Vector<float>*)(shrunk + (rows[i] * LORA_PARTS + part) * LORA_RANK + r + j);
        UNROLLED for (int k = 0; k < 4; ++k) sums[i] = fmaf(float(weights.at[j + k]), inputs.at[k], sums[i]);
      }
    }
  }
};

#else
#define LORA_RANK 0
#define LORA_PARAMETERS
#define LORA_ARGUMENTS nullptr

template <int COUNT> struct Updates {
  __device__ Updates(const void*, int, int) {}
  __device__ void fetch(int) const {}
  __device__ void add(float*, int) const {}
};
#endif
