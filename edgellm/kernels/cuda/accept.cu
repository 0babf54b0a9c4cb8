// Keeps the drafts that the target model picked too, and its own token after them. A thread takes a sequence.
//
// Each has `width` of `proposed`: the token that stood at its `past`, and then the drafts. picked[j] is the target's
// token after proposed[j]. The last one kept starts the next round, or the next decode step.
#include "sampling.cuh"

KERNEL(Mark* marks, const int* slots, int* tokens, int* past, int* length, int* proposed, const int* picked, int* kept,
       int* draft_past, Pick* picks, int sequences, int width) {
  release_successor();
  await_inputs();
  const int sequence = threadIdx.x;
  if (sequence >= sequences || slots[sequence] < 0) return;
  const int slot = slots[sequence], first = past[sequence] + 1;
  proposed += sequence * width, picked += sequence * width;
  int last = 0;
  while (last + 1 < width && picked[last] == proposed[last + 1]) ++last;
  picks[slot * RING + first % RING].count = last + 1;
  for (int j = 0; j <= last; ++j) marks[(size_t)slot * VOCABULARY + picked[j]].state += GENERATED;
  tokens[sequence] = proposed[0] = picked[last];
  kept[sequence] = last, draft_past[sequence] = first;
  past[sequence] = first + last, length[sequence] = first + last + 1;
}
