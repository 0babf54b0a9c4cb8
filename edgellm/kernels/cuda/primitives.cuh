// Every PTX instruction that the kernels use. All of them exist from sm80, except dependent launch.
#pragma once

__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline unsigned short float_to_bfloat(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#define DEFINE_PAIR(name, type)                                                  \
  __device__ inline unsigned name(float low, float high) {                       \
    unsigned pair;                                                               \
    asm("cvt.rn." type ".f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));   \
    return pair;                                                                 \
  }
DEFINE_PAIR(floats_to_halves, "f16x2")
DEFINE_PAIR(floats_to_bfloats, "bf16x2")

// One half of a word, in both halves. An instruction on pairs takes that as an operand for free.
__device__ inline unsigned low_twice(unsigned word) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(word));
  return word;
}

__device__ inline unsigned high_twice(unsigned word) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(word));
  return word;
}

// Each nibble of `selector` names one of the eight bytes. With its top bit set, it repeats that byte's sign.
__device__ inline unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
  unsigned word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

// Each bit is a's where `mask` has a one, and else b's.
__device__ inline unsigned choose_bits(unsigned a, unsigned b, unsigned mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(a) : "r"(b), "r"(mask));
  return a;
}

#define DEFINE_FMA(name, type)                                                     \
  __device__ inline unsigned name(unsigned a, unsigned b, unsigned c) {            \
    asm("fma.rn." type " %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));     \
    return c;                                                                      \
  }
DEFINE_FMA(fma_halves, "f16x2")
DEFINE_FMA(fma_bfloats, "bf16x2")

#define DEFINE_MMA(name, instruction)                                                              \
  __device__ inline void name(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {   \
    asm(instruction " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                       \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                           \
  }
DEFINE_MMA(mma_half, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
DEFINE_MMA(mma_bfloat, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(mma_tf32, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")

// The same value, which the compiler then keeps in a register. It would otherwise work it out again in every loop.
template <typename V> __device__ inline V kept(V value) {
  if constexpr (sizeof(V) == 8) asm volatile("" : "+l"(value));
  else asm volatile("" : "+r"(value));
  return value;
}

__device__ inline unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Four matrices of 8 rows by 16 bytes. Lane i gives the address of row i % 8 of matrix i / 8.
#define DEFINE_LOAD_MATRICES(name, modifier)                                             \
  __device__ inline void name(unsigned (&r)[4], const void* row) {                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                        \
                 : "r"(shared_address(row))                                              \
                 : "memory");                                                            \
  }
DEFINE_LOAD_MATRICES(load_matrices, "")
DEFINE_LOAD_MATRICES(load_matrices_transposed, ".trans")

// 16 bytes from global to shared memory, or 16 zeros. `stream_async` also brings what follows them into L2.
#define DEFINE_COPY(name, hint)                                                                                       \
  __device__ inline void name(void* to, const void* from, bool valid) {                                               \
    asm volatile("{.reg .pred zeros; setp.eq.u32 zeros, %2, 0; cp.async.cg.shared.global" hint " [%0], [%1], 16, zeros;}" \
                 ::"r"(shared_address(to)), "l"(from), "r"((unsigned)valid)                                           \
                 : "memory");                                                                                         \
  }
DEFINE_COPY(copy_async, "")
DEFINE_COPY(stream_async, ".L2::256B")

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a batch of copies, which may be empty; and waits for all batches but the newest few.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int NEWEST> __device__ inline void await_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(NEWEST) : "memory");
}

// Whether this is the last of `count` arrivals, which leaves `counter` zero and sees what the others wrote before.
__device__ inline bool arrive_last(int* counter, int count) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(count - 1) : "memory");
  return before == count - 1;
}

// exp2f, with zero for a subnormal result.
__device__ inline float exp2_normal(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// To within one unit in the last place.
__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 16 bytes that this kernel reads once. Not `.nc`, which the assembler is free to move past `await_inputs`.
__device__ inline uint4 load_weights(const void* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

// A byte or two of weights, in a whole register. A narrower one would have to be touched as soon as it was loaded.
#define DEFINE_LOAD(name, type)                                       \
  __device__ inline unsigned name(const void* from) {                 \
    unsigned word;                                                    \
    asm volatile("ld.global." type " %0, [%1];" : "=r"(word) : "l"(from));  \
    return word;                                                      \
  }
DEFINE_LOAD(load_byte, "u8")
DEFINE_LOAD(load_short, "u16")

__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Dependent launch. A kernel lets its successor start at once, and may itself fetch weights early. It must not use
// anything else, nor write, until `await_inputs` returns. One that is ENCLOSED in an engine releases nothing, since
// its successor is TensorRT's.
__device__ inline void release_successor() {
#if __CUDA_ARCH__ >= 900 && !ENCLOSED
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Aligned to a row of banks, without which `copy_async` takes several times as many passes.
__device__ inline unsigned char* shared_memory() {
  extern __shared__ __align__(128) unsigned char memory[];
  return memory;
}
