// Attention over a ring of keys and values, on the tensor cores, with a running softmax. If it is not CAUSAL, every
// token sees the first `past` keys.
//
// A row is one query head of one token. A block takes 16 * ROW_WARPS rows that share a KV head, so any GQA ratio fills
// its tiles and K and V are read once for the whole group. VALUE_WARPS warps share each 16 rows: each computes a part
// of the scores, and keeps a part of the output, which is what lets a head of 512 fit in registers.
//
// Prefill has many rows and spends its warps on them. Decode has few, so it spends them on values and also cuts the
// keys over gridDim.y blocks, of which the last to finish joins the partial results. Where those are too much for one
// block to read, each GROUP of them is joined first. Each token of a short fixed run gets blocks of its own, and so the
// very result that it would get alone. A prefill of few tokens cuts its keys too. No block takes fewer than MIN_SHARE,
// which is 0 if they are never cut.
//
// An FP8 cache is copied as it is and widened in shared memory. Its two factors scale the scores and the result.
//
// If it PREPARES, it has one token and does rope.cu's work too, while the older keys are on their way. Every block
// prepares its queries, and the one that covers the new position writes that key and value, to its tile and the cache.
#include "attention_tiles.cuh"

constexpr int TOKEN_TILES = ceil_div(RATIO, ROWS);
constexpr int PRELOADED = STAGES > 1 ? STAGES - 1 : 1;  // tiles
constexpr int HINTED = CAUSAL ? 1 : 4;  // tiles that decode fetches to L2 early. Cross-attention follows only a small GEMV
constexpr int RECORD = VALUE_SIZE + 4;  // a partial result: the weighted values, the largest score, the sum of weights
// In the join, JOINERS threads share a row, and each has JOINED runs of four values from JOIN_BATCH blocks in flight.
constexpr int RUNS = ceil_div(REAL_ROWS * VALUE_SIZE / 4, THREADS);
constexpr int JOINED = RUNS > 2 && VALUE_SIZE % 16 == 0 ? 4 : RUNS > 1 ? 2 : 1, JOINERS = VALUE_SIZE / 4 / JOINED;
constexpr int JOIN_BATCH = JOINED > 2 ? GROUP : 11, UNGROUPED = 128 * 1024 / (REAL_ROWS * VALUE_SIZE * 4);

struct alignas(2 * sizeof(T)) Neighbours {
  T first, second;
};

__device__ inline int first_visible(int position) {
  return max(WINDOW ? position - WINDOW + 1 : 0, CHUNK ? position - position % max(CHUNK, 1) : 0);
}

__device__ inline int first_hidden(int past, int row) { return CAUSAL ? past + row / RATIO + 1 : past; }

// The positions [begin, end) that this block covers, and how many blocks have any.
struct Span {
  int begin, end, blocks;
  __device__ Span(int past, int first_row, int rows) {
    const int low = first_visible(past + first_row / RATIO), high = first_hidden(past, min(first_row + ROWS, rows) - 1);
    const int share = round_up(max(ceil_div(max(high - low, 1), gridDim.y), MIN_SHARE), KEYS);
    begin = low + blockIdx.y * share, end = min(begin + share, high), blocks = ceil_div(high - low, share);
  }
};

// Takes in one row of `count` records. Loads go out in batches, ahead of the arithmetic.
__device__ inline void join(float (&sum)[JOINED][4], float& top, float& total, const float* records, int count, int column) {
  for (int first = 0; first < count; first += JOIN_BATCH) {
    float4 part[JOIN_BATCH][JOINED];
    float2 weight[JOIN_BATCH];
    UNROLLED for (int j = 0; j < JOIN_BATCH; ++j) {
      const float* from = records + min(first + j, count - 1) * ROWS * RECORD;
      UNROLLED for (int n = 0; n < JOINED; ++n) part[j][n] = __ldcg((const float4*)(from + column) + n * JOINERS);
      weight[j] = __ldcg((const float2*)(from + VALUE_SIZE));
    }
    UNROLLED for (int j = 0; j < JOIN_BATCH; ++j) {
      const float higher = fmaxf(top, weight[j].x), shrink = exp2_normal(top - higher);
      const float share = first + j < count ? exp2_normal(weight[j].x - higher) : 0.f;
      UNROLLED for (int n = 0; n < JOINED; ++n) {
        const float added[4] = {part[j][n].x, part[j][n].y, part[j][n].z, part[j][n].w};
        UNROLLED for (int c = 0; c < 4; ++c) sum[n][c] = fmaf(sum[n][c], shrink, added[c] * share);
      }
      total = fmaf(total, shrink, weight[j].y * share), top = higher;
    }
  }
}

STATE_KERNEL(PROJECTED, Entry* keys, Entry* values, const int* past, const float* sinks, const float* key_factor,
             const float* value_factor, VIEW(GATE) gate, T* out, float* records, int* finished, int tokens) {
  T* queries = (T*)shared_memory();
  T* stages = queries + ROWS * KEY_STRIDE;
  float2* exchange = (float2*)(stages + STAGES * STAGE);
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int sequence = blockIdx.z / KV_HEADS, tile = gridDim.x - 1 - blockIdx.x;  // the longest rows start first
  const int first_row = DECODE ? tile / TOKEN_TILES * RATIO + tile % TOKEN_TILES * ROWS : tile * ROWS;
  const int rows = (DECODE ? tile / TOKEN_TILES + 1 : tokens) * RATIO;
  const float score_scale = SCALE * (FP8 ? *key_factor : 1.f), value_scale = FP8 ? *value_factor : 1.f;
  const int slot = SLOT_OF(sequence);  // the host wrote it, so there is no need to wait
  const size_t own_cache = (size_t)(IS_PADDING(slot) ? 0 : slot) * KV_HEADS + blockIdx.z % KV_HEADS;
  keys += own_cache * CAPACITY * KEY_SIZE;
  values += own_cache * CAPACITY * VALUE_SIZE;
  auto head_of = [&](int row) { return blockIdx.z % KV_HEADS * RATIO + row % RATIO; };
  auto index_of = [&](int row) { return ((size_t)sequence * tokens + row / RATIO) * HEADS + head_of(row); };
  auto write = [&](int row, int column, float first, float second) {
    auto opening = [&](int i) { return GATE_DTYPE ? sigmoid(gate(sequence * tokens + row / RATIO, head_of(row), column + i)) : 1.f; };
    *(Neighbours*)(out + index_of(row) * VALUE_SIZE + column) = {T(first * opening(0)), T(second * opening(1))};
  };
  release_successor();
  prefetch_gains(q_gain, k_gain);

  if (DECODE) {  // only a hint, so a stale length does no harm
    const Span early(past[sequence], first_row, rows);
    for (int p = early.begin + threadIdx.x / 2; p < min(early.end, early.begin + HINTED * KEYS); p += THREADS / 2) {
      const int size = threadIdx.x % 2 ? VALUE_SIZE : KEY_SIZE;
      const Entry* entry = (threadIdx.x % 2 ? values : keys) + (size_t)((unsigned)p % CAPACITY) * size;
      for (int i = 0; i < size; i += 128 / sizeof(Entry)) prefetch(entry + i);
    }
  }
  await_inputs();
  const int start = past[sequence];
  const Span span(start, first_row, rows);
  if (span.begin >= span.end) return;

  auto load_stage = [&](int stage, int base) {
    const int place = (unsigned)base % CAPACITY, count = span.end - base, owned = base < span.begin + PRELOADED * KEYS;
    auto entry = [&](int i) { return CAPACITY < KEYS ? (place + i) % CAPACITY : place + i - (place + i < CAPACITY ? 0 : CAPACITY); };
    T* to = stages + stage * STAGE;
    if (count > 0) {
      load_tile<KEYS, KEY_SIZE, KEY_WIDTH, Entry>(to, count, start - base, owned, [&](int i) { return keys + (size_t)entry(i) * KEY_SIZE; });
      load_tile<KEYS, VALUE_SIZE, VALUE_WIDTH, Entry>(to + KEYS * KEY_STRIDE, count, start - base, owned,
                                                      [&](int i) { return values + (size_t)entry(i) * VALUE_SIZE; });
    }
    commit_copies();
  };
  load_tile<ROWS, KEY_SIZE, KEY_WIDTH, T>(queries, rows - first_row, 0, RATIO, [&](int i) {
    return PREPARES ? (const T*)keys : (const T*)q.base + index_of(min(first_row + i, rows - 1)) * KEY_SIZE;
  });
  _Pragma("unroll 1") for (int stage = 0; stage < PRELOADED; ++stage) load_stage(stage, span.begin + stage * KEYS);
#if PREPARES
  cos += (SHARED_ANGLES ? 0 : sequence) * ANGLES, sin += (SHARED_ANGLES ? 0 : sequence) * ANGLES;
  auto into = [&](T* cache, int size, T* tile, int stride) {  // a later tile gets it from the cache
    return [=](int i, T x) {
      if (!IS_PADDING(slot)) cache[(size_t)((unsigned)start % CAPACITY) * size + i] = x;
      if (const int n = start - span.begin; n < PRELOADED * KEYS) tile[n / KEYS * STAGE + n % KEYS * stride + i] = x;
    };
  };
  for (int job = warp, kv_head = blockIdx.z % KV_HEADS; job < RATIO + (span.end > start ? 2 : 0); job += THREADS / 32) {
    if (job < RATIO) PREPARE(Q, q, sequence, head_of(job), [&](int i, T x) { queries[job * KEY_STRIDE + i] = x; });
    else if (job == RATIO) PREPARE(K, k, sequence, kv_head, into(keys, KEY_SIZE, stages, KEY_STRIDE));
    else PREPARE(V, v, sequence, kv_head, into(values, VALUE_SIZE, stages + KEYS * KEY_STRIDE, VALUE_STRIDE));
  }
#endif

  // A lane holds two rows: half 0 is row g of its warp's 16, and half 1 is row g + 8.
  const int own_row = warp / VALUE_WARPS * 16 + g, own_value = warp % VALUE_WARPS * OWN_VALUES;
  float sums[OWN_VALUES / 8][4] = {}, peak[2] = {-1e30f, -1e30f}, mass[2] = {};
  for (int base = span.begin, stage = 0; base < span.end; base += KEYS, stage = (stage + 1) % STAGES) {
    await_copies_but<PRELOADED - 1>();
    if (FP8) {
      widen_tile<KEY_WIDTH>(stages + stage * STAGE);
      widen_tile<VALUE_WIDTH>(stages + stage * STAGE + KEYS * KEY_STRIDE);
    }
    __syncthreads();
    if (STAGES > 1) load_stage((stage + PRELOADED) % STAGES, base + PRELOADED * KEYS);
    float scores[KEYS / 8][4] = {};
    score(scores, queries + (own_row - g) * KEY_STRIDE, stages + stage * STAGE, exchange);
    UNROLLED for (int half = 0; half < HALVES; ++half) {
      const int row = first_row + own_row + 8 * half;
      const int low = first_visible(start + row / RATIO), high = min(first_hidden(start, row), span.end);
      UNROLLED for (int i = 0; i < KEYS / 4; ++i) {
        float& s = scores[i / 2][2 * half + i % 2];
        s = SOFTCAP > 0 ? SOFTCAP * LOG2E * tanhf(s * (score_scale / fmaxf(SOFTCAP, 1e-30f))) : s * (score_scale * LOG2E);
      }
      if (base < low || base + KEYS > high) UNROLLED for (int i = 0; i < KEYS / 4; ++i)
        if (const int key = base + i / 2 * 8 + 2 * t + i % 2; key < low || key >= high) scores[i / 2][2 * half + i % 2] = -INF;
      float top = peak[half];
      UNROLLED for (int i = 0; i < KEYS / 4; ++i) top = fmaxf(top, scores[i / 2][2 * half + i % 2]);
      top = warp_reduce<4>(top, Max());
      const float shrink = exp2_normal(peak[half] - top);
      peak[half] = top, mass[half] *= shrink;
      UNROLLED for (int i = 0; i < KEYS / 4; ++i) {
        float& s = scores[i / 2][2 * half + i % 2];
        mass[half] += s = exp2_normal(s - top);
      }
      UNROLLED for (int i = 0; i < OWN_VALUES / 4; ++i) sums[i / 2][2 * half + i % 2] *= shrink;
    }
    multiply_values(sums, scores, stages + stage * STAGE + KEYS * KEY_STRIDE + own_value);
    if (STAGES == 1 && base + KEYS < span.end) {
      __syncthreads();
      load_stage(0, base + KEYS);
    }
  }

  auto normaliser = [&](int row, float top, float total) {
    return value_scale / (total + (SINKS ? exp2f(sinks[head_of(row)] * LOG2E - top) : 0.f));
  };
  const bool alone = !MIN_SHARE || span.blocks == 1;
  const int team = blockIdx.z * gridDim.x + tile;
  const int groups = ceil_div(gridDim.y, GROUP);  // their records follow the blocks'
  auto record = [&](int n, int row) { return records + (((size_t)team * (gridDim.y + groups) + n) * ROWS + row) * RECORD; };
  UNROLLED for (int half = 0; half < HALVES; ++half) {
    const int local = own_row + 8 * half, row = first_row + local;
    const float total = warp_reduce<4>(mass[half], Sum());
    if (row >= rows) continue;
    const float scale = normaliser(row, peak[half], total);
    UNROLLED for (int i = 0; i < OWN_VALUES / 8; ++i) {
      const int column = own_value + i * 8 + 2 * t;
      const float* pair = sums[i] + 2 * half;
      if (column >= VALUE_SIZE) continue;
      if (alone) write(row, column, pair[0] * scale, pair[1] * scale);
      else *(float2*)(record(blockIdx.y, local) + column) = {pair[0], pair[1]};
    }
    if (!alone && own_value == 0 && t < 2) record(blockIdx.y, local)[VALUE_SIZE + t] = t ? total : peak[half];
  }
  if (alone) return;

  __shared__ bool last;
  const int group = blockIdx.y / GROUP;
  const bool grouped = span.blocks > max(UNGROUPED, GROUP);
  _Pragma("unroll 1") for (int whole = !grouped; whole < 2; ++whole) {
    const int first = !whole ? group * GROUP : grouped ? gridDim.y : 0;
    const int count = !whole ? min(GROUP, span.blocks - first) : grouped ? ceil_div(span.blocks, GROUP) : span.blocks;
    __syncthreads();
    if (threadIdx.x == 0) last = arrive_last(finished + team * (groups + 1) + (whole ? groups : group), count);
    __syncthreads();
    if (!last) return;
    for (int i = threadIdx.x; i < min(ROWS, rows - first_row) * JOINERS; i += THREADS) {
      const int local = i / JOINERS, column = i % JOINERS * 4;
      float top = -1e30f, total = 0.f, sum[JOINED][4] = {};
      join(sum, top, total, record(first, local), count, column);
      const float scale = normaliser(first_row + local, top, total);
      float* joined = record(gridDim.y + group, local);
      if (!whole && column == 0) *(float2*)(joined + VALUE_SIZE) = {top, total};
      UNROLLED for (int n = 0; n < JOINED; ++n) {
        const int at = column + 4 * n * JOINERS;
        if (whole) UNROLLED for (int c = 0; c < 4; c += 2) write(first_row + local, at + c, sum[n][c] * scale, sum[n][c + 1] * scale);
        else *(float4*)(joined + at) = {sum[n][0], sum[n][1], sum[n][2], sum[n][3]};
      }
    }
  }
}
