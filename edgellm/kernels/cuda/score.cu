// Applies the bias, the bans, the penalties and a grammar's mask to the logits, and sums up each group for pick.cu.
//
// A warp takes a group. For log-probabilities it sums up the raw logits too. Without top-k it also draws one of its
// tokens, which spares pick.cu's one block the noise of the whole vocabulary.
#include "sampling.cuh"

KERNEL(const float* logits, const Settings* all_settings, const Mark* marks, Scores* scratch, const unsigned* masks,
       const int* slots, const int* tokens, const int* past, int first, int run, int width) {
  const int group = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  const auto [sequence, ahead] = Place(blockIdx.y, first, run);
  release_successor();
  const int slot = slots[sequence];  // the host wrote it and the settings, so there is no need to wait
  const Settings settings = all_settings[max(slot, 0)];
  await_inputs();
  if (group >= GROUPS || slot < 0) return;
  Scores& scores = scratch[blockIdx.y];
  auto token_of = [&](int j) { return group * GROUP + j * 32 + threadIdx.x % 32; };
  float score[GROUP / 32];
  UNROLLED for (int j = 0; j < GROUP / 32; ++j)
    score[j] = token_of(j) < VOCABULARY ? logits[(size_t)blockIdx.y * VOCABULARY + token_of(j)] : -INF;

  auto peak_of = [&] {  // NaN must reach pick.cu, and a maximum would drop it
    float peak = -INF;
    UNROLLED for (int j = 0; j < GROUP / 32; ++j) peak = fmaxf(peak, score[j] == score[j] ? score[j] : INF);
    return warp_reduce(peak, Max());
  };
  auto mass_of = [&](float peak, float temperature) {
    float mass = 0.f;
    if (temperature > 0.f && peak > -INF) UNROLLED for (int j = 0; j < GROUP / 32; ++j) mass += expf((score[j] - peak) / temperature);
    return warp_reduce(mass, Sum());
  };
  if (settings.logprobs >= 0) {
    u64 best = 0;
    UNROLLED for (int j = 0; j < GROUP / 32; ++j) best = Max()(best, key_of(score[j], token_of(j)));
    best = warp_reduce(best, Max());
    const float peak = peak_of(), mass = mass_of(peak, 1.f);
    if (threadIdx.x % 32 == 0) scores.best[group] = best, scores.raw_mass[group][0] = peak, scores.raw_mass[group][1] = mass;
  }
  if (settings.marked) UNROLLED for (int j = 0; j < GROUP / 32; ++j) {
    if (token_of(j) >= VOCABULARY) continue;
    const Mark mark = marks[(size_t)slot * VOCABULARY + token_of(j)];
    const int position = past[sequence] + ahead + 1;
    int count = mark.state / GENERATED;
    for (int i = 1; i <= ahead; ++i) count += tokens[sequence * width + i] == token_of(j);
    float x = score[j] + mark.bias;
    if (count || mark.state & IN_PROMPT) x = x < 0.f ? x * settings.repetition_penalty : x / settings.repetition_penalty;
    if (count) x -= fmaf(count, settings.frequency_penalty, settings.presence_penalty);
    if (mark.state & STOPS && position < settings.stop_position) x -= INF;
    if (mark.state & NOT_FIRST && position == settings.first_position) x -= INF;
    score[j] = x;
  }
  if (masks && settings.masked) UNROLLED for (int j = 0; j < GROUP / 32; ++j)
    if (!(masks[((size_t)blockIdx.y * GROUPS + group) * (GROUP / 32) + j] >> threadIdx.x % 32 & 1)) score[j] -= INF;
  UNROLLED for (int j = 0; j < GROUP / 32; ++j) scores.token[token_of(j)] = score[j];
  const float peak = peak_of(), mass = mass_of(peak, settings.temperature);
  if (threadIdx.x % 32 == 0) scores.peak[group] = peak, scores.mass[group] = mass;
  if (settings.temperature == 0.f || settings.top_k > 0) return;
  u64 drawn = 0;
  UNROLLED for (int j = 0; j < GROUP / 32; ++j)
    drawn = Max()(drawn, draw_key(settings, past[sequence] + ahead + 1, token_of(j), score[j], peak));
  drawn = warp_reduce(drawn, Max());
  if (threadIdx.x % 32 == 0) scores.candidates[group] = ~(unsigned)drawn;
}
