// gemv.cu's rows of x in shared memory, with the norm before the matmul.
#pragma once
#include "matrix.cuh"

using Gain = Element<GAIN_DTYPE>;
using Shift = Element<SHIFT_DTYPE>;
enum Norm { NO_NORM, RMS_NORM, LAYER_NORM };
// An RMS norm's scale can wait for the sums, which saves a pass and a barrier. Without it, float16 might overflow.
constexpr bool LATE_SCALE = NORM == RMS_NORM && !SHIFT_DTYPE && DTYPE != 2;
// The same number of warps share a row in a block of any size, so its sums are always taken in the same order.
constexpr int ROW_WARPS = 8, TEAMS = WARPS / ROW_WARPS, OWN_ROWS = ceil_div(ROWS, TEAMS);

// Where element k of a row of x lies in shared memory. Lanes that read 64 bytes apart would otherwise share banks.
__device__ inline int slot(int k) { return RUN == 4 * VEC && sizeof(T) == 2 ? k ^ (k >> 3 & VEC) : k; }

// Up to ROWS rows. Each thread works on the elements that it copied.
struct Staged {
  T* x = (T*)shared_memory();
  Gain* gain = (Gain*)(x + ROWS * STAGED_STRIDE);
  Shift* shift = (Shift*)(gain + (GAIN_DTYPE ? K : 0));
  float (*partial)[ROWS][ROW_WARPS];  // each warp's sums of x, and of its squares

  // These are weights, and may be fetched before the inputs are ready.
  __device__ Staged(const Gain* given_gain, const Shift* given_shift, float (*partial)[ROWS][ROW_WARPS]) : partial(partial) {
    if (GAIN_DTYPE) copy(gain, given_gain);
    if (SHIFT_DTYPE) copy(shift, given_shift);
  }

  __device__ void start(const T* from, int rows) {
    for_own_vectors(rows, [&](int n, int k) { copy_async(&at(row_of(n), k), from + (size_t)row_of(n) * K + k, true); });
  }

  // `arrange` may reorder a vector's elements.
  template <typename F> __device__ void finish(int rows, F arrange) {
    await_copies();
    if (NORM != NO_NORM) normalise(rows);
    for_own_vectors(rows, [&](int n, int k) { arrange((uint4&)at(row_of(n), k)); });
    __syncthreads();
  }

  __device__ Vector<T>& at(int row, int k) const { return *(Vector<T>*)(x + row * STAGED_STRIDE + slot(k)); }

  // What a row's sums must still be multiplied by.
  __device__ float late_scale(int row) const { return LATE_SCALE ? rsqrtf(mean(1, row) + EPS) : 1.f; }

 private:
  template <typename E> struct alignas(sizeof(E) * VEC < 16 ? 8 : 16) Several { E at[VEC]; };

  template <typename E> __device__ static void copy(E* to, const E* from) {
    constexpr int SIZE = Vector<E>::SIZE, OWN = larger(SIZE, VEC);
    for (int k = threadIdx.x * OWN; k < K; k += THREADS * OWN)
      UNROLLED for (int i = 0; i < OWN; i += SIZE) copy_async(to + k + i, from + k + i, true);
  }

  __device__ static int row_of(int n) { return n * TEAMS + (TEAMS > 1 ? threadIdx.x / (32 * ROW_WARPS) : 0); }

  __device__ float mean(int which, int row) const {
    float sum = 0.f;
    UNROLLED for (int warp = 0; warp < ROW_WARPS; ++warp) sum += partial[which][min(row, ROWS - 1)][warp];
    return sum * (1.f / K);
  }

  // use(n, k) for the vector at k in this thread's n-th row.
  template <typename F> __device__ static void for_own_vectors(int rows, F use) {
    UNROLLED for (int first = 0; first < K; first += 32 * ROW_WARPS * VEC)
      if (const int k = first + threadIdx.x % (32 * ROW_WARPS) * VEC; k < K) UNROLLED for (int n = 0; n < OWN_ROWS; ++n)
        if (ROWS * TEAMS == 1 || row_of(n) < rows) use(n, k);
  }

  template <typename F> __device__ void post_sums(int which, int rows, F term) const {
    float sums[OWN_ROWS] = {};
    for_own_vectors(rows, [&](int n, int k) {
      const Vector<T> v = at(row_of(n), k);
      UNROLLED for (int i = 0; i < VEC; ++i) sums[n] = term(sums[n], n, float(v.at[i]));
      if (LATE_SCALE && GAIN_DTYPE) rescale(row_of(n), k, v, 0.f, 1.f);
    });
    UNROLLED for (int n = 0; n < OWN_ROWS; ++n) {
      const float sum = warp_reduce(sums[n], Sum());
      if (threadIdx.x % 32 == 0 && row_of(n) < ROWS) partial[which][row_of(n)][threadIdx.x / 32 % ROW_WARPS] = sum;
    }
  }

  __device__ void rescale(int row, int k, Vector<T> v, float centre, float scale) const {
    const Several<Gain> gains = GAIN_DTYPE ? *(const Several<Gain>*)(gain + k) : Several<Gain>();
    const Several<Shift> shifts = SHIFT_DTYPE ? *(const Several<Shift>*)(shift + k) : Several<Shift>();
    at(row, k) = narrowed<T, VEC, Vector<T>>([&](int i) {
      const float scaled = (float(v.at[i]) - centre) * scale * (GAIN_DTYPE ? float(gains.at[i]) : 1.f);
      return SHIFT_DTYPE ? scaled + float(shifts.at[i]) : scaled;
    });
  }

  __device__ void normalise(int rows) {
    constexpr bool OTHERS_COPIED_GAIN = GAIN_DTYPE && (TEAMS > 1 || sizeof(Gain) < sizeof(T));
    float centre[OWN_ROWS] = {}, scale[OWN_ROWS];
    if (NORM == LAYER_NORM) post_sums(0, rows, [](float sum, int, float v) { return sum + v; });
    if (NORM == LAYER_NORM || (LATE_SCALE && OTHERS_COPIED_GAIN)) __syncthreads();
    if (NORM == LAYER_NORM) UNROLLED for (int n = 0; n < OWN_ROWS; ++n) centre[n] = mean(0, row_of(n));
    post_sums(1, rows, [&](float sum, int n, float v) { return fmaf(v - centre[n], v - centre[n], sum); });
    if (LATE_SCALE) return;
    __syncthreads();
    UNROLLED for (int n = 0; n < OWN_ROWS; ++n) scale[n] = rsqrtf(mean(1, row_of(n)) + EPS);
    for_own_vectors(rows, [&](int n, int k) { rescale(row_of(n), k, at(row_of(n), k), centre[n], scale[n]); });
  }
};
