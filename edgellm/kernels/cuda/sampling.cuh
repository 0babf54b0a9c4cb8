// What the sampling kernels share. kernels/sampling.py lays out the same structures for the host.
//
// The vocabulary is cut into groups of 128 tokens. Settings live on the GPU, so one captured graph serves them all.
#pragma once
#include "common.cuh"

constexpr int GROUP = 128, GROUPS = ceil_div(VOCABULARY, GROUP);

// One for each slot.
struct Settings {
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int top_k;
  unsigned seed;
  int first_position, stop_position;  // of the first new token, and of the first that may be a stop token
  int logprobs;                       // how many of the likeliest tokens to report; -1 for no log-probabilities at all
  int marked;                         // whether the slot's marks apply
  int masked;                         // whether a grammar gives each of its rows a mask
};

// One for each slot and token. `state` holds the flags, plus GENERATED for each time that the token was generated.
struct alignas(8) Mark {
  float bias;
  int state;
};
constexpr int IN_PROMPT = 1, STOPS = 2, NOT_FIRST = 4, GENERATED = 8;

// What the host reads. Each slot has a ring buffer of RING, indexed by position.
struct Pick {
  int token;  // -1 where the logits were not finite
  int count;  // of the tokens that this step gave, in the first of them
  float logprob;
  int top_tokens[MAX_TOP];
  float top_logprobs[MAX_TOP];
};

// If `first` is negative, each row of logits is a sequence. Otherwise each sequence has `run` rows, and `width` tokens:
// its last, and then the drafts. Its row j follows its token first + j.
struct Place {
  int sequence, ahead;
  __device__ Place(int row, int first, int run) : sequence(first < 0 ? row : row / run), ahead(first < 0 ? 0 : first + row % run) {}
};

// The token with the highest key is a draw from the softmax. `base` is any score that keeps the quotients small.
__device__ inline u64 draw_key(const Settings& settings, int position, unsigned token, float score, float base) {
  return key_of((score - base) / settings.temperature - logf(-logf(uniform(scramble(settings.seed + position), token))), token);
}

// One row's scratch memory.
struct alignas(8) Scores {
  float token[GROUPS * GROUP];
  float peak[GROUPS], mass[GROUPS];  // of each group; the mass is relative to the peak
  int candidates[GROUPS * GROUP];  // top-k's list or, without top-k, each group's own draw
  u64 best[GROUPS];            // of each group's raw logits, as a key
  float raw_mass[GROUPS][2];  // its peak, and its mass relative to that
};
