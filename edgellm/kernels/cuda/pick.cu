// Picks each sequence's next token, and moves the sequence on by one, so that the next step needs nothing from the host.
//
// A block takes a row. Nothing is sorted: top-k is a threshold on the score, found by bisection, and top-p rejects
// draws. A bisection over the groups' peaks first gives a floor under both, which usually leaves few candidates. The
// token is the candidate with the highest score plus Gumbel noise, which is a draw from their softmax.
//
// In a round of speculation, nothing moves on. A draft, which has no `picks`, joins `tokens`, and its position is the
// drafter's next past. The noise depends on the position alone, so the target model picks the very tokens that it
// would without drafts, and a draft that draws the same noise is likely to match.
#include "sampling.cuh"

constexpr float UNIT = 0x1p36f;  // masses are summed as integers, so the order of the candidates cannot matter
constexpr float HOPELESS = 20.f;  // the noise spans less than this

template <typename Score, typename Weight> __device__ inline u64 total_from(unsigned rank, int n, Score score, Weight weight) {
  u64 total = 0;
  _Pragma("unroll 8") for (int i = threadIdx.x; i < n; i += THREADS) {
    const float x = score(i);
    total += weight(x) * (rank_of(x) >= rank);  // with no branch, so that the loads overlap
  }
  return block_reduce(total, Sum());
}

// The highest rank such that the scores at or above it weigh at least `target`; 0 if all of them weigh less.
template <typename Score, typename Weight> __device__ inline unsigned threshold(u64 target, int n, Score score, Weight weight) {
  unsigned rank = 0;
  for (unsigned bit = 0x80000000u; bit; bit >>= 1)
    if (total_from(rank | bit, n, score, weight) >= target) rank |= bit;
  return rank;
}

// Log-probabilities are those of the raw logits. Each of the likeliest tokens is the best of the groups' best, and
// the next best of its group then takes its place.
__device__ inline void report_logprobs(Pick& pick, Scores& scores, const float* logits, int token, int wanted) {
  float peak = -INF, mass = 0.f;
  for (int i = threadIdx.x; i < GROUPS; i += THREADS) peak = fmaxf(peak, scores.raw_mass[i][0]);
  peak = block_reduce(peak, Max());
  for (int i = threadIdx.x; i < GROUPS; i += THREADS) mass += scores.raw_mass[i][1] * expf(scores.raw_mass[i][0] - peak);
  const float log_mass = logf(block_reduce(mass, Sum()));
  if (threadIdx.x == 0) pick.logprob = logits[token] - peak - log_mass;
  for (int n = 0; n < wanted; ++n) {
    u64 best = 0;
    for (int i = threadIdx.x; i < GROUPS; i += THREADS) best = Max()(best, scores.best[i]);
    best = block_reduce(best, Max());
    const unsigned top = ~(unsigned)best, other = top / GROUP * GROUP + threadIdx.x;
    const u64 key = threadIdx.x < GROUP && other < VOCABULARY ? key_of(logits[other], other) : 0;
    const u64 next = block_reduce(key < best ? key : 0, Max());
    if (threadIdx.x == 0) scores.best[top / GROUP] = next, pick.top_tokens[n] = top, pick.top_logprobs[n] = logits[top] - peak - log_mass;
    __syncthreads();
  }
}

KERNEL(const float* logits, const Settings* all_settings, Mark* marks, Scores* scratch, const int* slots, int* tokens,
       int* past, int* length, int* chosen, int* draft_past, Pick* picks, int first, int run, int width) {
  __shared__ int listed, opened, open[GROUPS];
  const auto [sequence, ahead] = Place(blockIdx.x, first, run);
  release_successor();
  if (threadIdx.x == 0) listed = opened = 0;
  const int slot = slots[sequence];  // the host wrote it and the settings, so there is no need to wait
  const Settings settings = all_settings[max(slot, 0)];
  await_inputs();
  if (slot < 0) return;
  const int position = past[sequence] + ahead + 1;
  Scores& scores = scratch[blockIdx.x];
  float best = -INF;
  for (int i = threadIdx.x; i < GROUPS; i += THREADS) best = fmaxf(best, scores.peak[i]);
  best = block_reduce(best, Max());
  const bool finite = best > -INF && best < INF, greedy = settings.temperature == 0.f || !finite;
  const bool by_count = !greedy && settings.top_k > 0, by_mass = !greedy && settings.top_p < 1.f;

  auto one = [](float) { return 1ull; };
  auto mass = [&](float x) { return (u64)(expf((x - best) / settings.temperature) * UNIT); };
  auto nucleus = [&](u64 whole) { return Max()((u64)(settings.top_p * (float)whole), 1ull); };
  auto peak = [&](int i) { return scores.peak[i]; };
  unsigned floor = rank_of(greedy ? best : best - HOPELESS * settings.temperature);
  u64 whole = 0;
  if (by_count) {
    floor = Max()(floor, threshold(settings.top_k, GROUPS, peak, one));
  } else if (by_mass) {
    for (int i = threadIdx.x; i < GROUPS; i += THREADS) whole += (u64)((float)mass(scores.peak[i]) * scores.mass[i]);
    whole = block_reduce(whole, Sum());
    floor = Max()(floor, threshold(nucleus(whole), GROUPS, peak, mass));
  }

  for (int i = threadIdx.x; i < GROUPS; i += THREADS)
    if (rank_of(scores.peak[i]) >= floor) open[atomicAdd(&opened, 1)] = i;
  __syncthreads();
  // Only top-k's bisection goes over the candidates often enough to repay a list of them.
  auto opened_token = [&](int i) { return open[i / GROUP] * GROUP + i % GROUP; };
  for (int i = threadIdx.x; by_count && i < opened * GROUP; i += THREADS)
    if (const int token = opened_token(i); rank_of(scores.token[token]) >= floor) scores.candidates[atomicAdd(&listed, 1)] = token;
  __syncthreads();

  const int candidates = by_count ? listed : opened * GROUP;
  auto token_of = [&](int i) { return by_count ? scores.candidates[i] : opened_token(i); };
  auto candidate = [&](int i) { return scores.token[token_of(i)]; };
  if (by_count) floor = Max()(floor, threshold(settings.top_k, candidates, candidate, one));
  if (by_count && by_mass) whole = total_from(floor, candidates, candidate, mass);
  if (!greedy && settings.min_p > 0.f) floor = Max()(floor, rank_of(best + settings.temperature * logf(settings.min_p)));

  auto best_of = [&](int n, auto token_at, unsigned lowest) {
    u64 top = 0;
    _Pragma("unroll 8") for (int i = threadIdx.x; i < n; i += THREADS) {
      const unsigned token = token_at(i);
      const float x = scores.token[token];
      const u64 drawn = draw_key(settings, position, token, x, best);
      top = Max()(top, (greedy ? key_of(x, token) : drawn) * (rank_of(x) >= lowest));
    }
    return block_reduce(top, Max());
  };
  // The best of the groups' own draws is the draw from all tokens. It stands unless it is below the floor.
  u64 winner = greedy || by_count ? 0 : best_of(GROUPS, [&](int i) { return scores.candidates[i]; }, 0);

  // A winner is outside the nucleus if the scores above it fill that. So are all below it, and the best of the rest
  // is tried. That takes about 1 - log(top_p) rounds, and ends on the very token that a threshold would give.
  do {
    if (!winner || rank_of(scores.token[~(unsigned)winner]) < floor) winner = best_of(candidates, token_of, floor);
    if (by_mass) floor = rank_of(scores.token[~(unsigned)winner]) + 1;
  } while (by_mass && total_from(floor, candidates, candidate, mass) >= nucleus(whole));
  const int token = finite ? ~(unsigned)winner : 0;
  Pick* pick = picks + slot * RING + position % RING;
  if (picks && finite && settings.logprobs >= 0)
    report_logprobs(*pick, scores, logits + (size_t)blockIdx.x * VOCABULARY, token, settings.logprobs);
  if (threadIdx.x) return;
  chosen[blockIdx.x] = token;
  if (picks) pick->token = finite ? token : -1, pick->count = 1;
  else tokens[sequence * width + first + 1] = token, draft_past[sequence] = position;
  if (first >= 0) return;
  past[sequence] = position, length[sequence] = position + 1;
  if (settings.marked) marks[(size_t)slot * VOCABULARY + token].state += GENERATED;
}
