// Cross-entropy and its gradient, in place, a block for each row.
// Example: COLUMNS=50304 CLASSES=50257 PACK=8 TEAM=1024 IGNORED=-1
// Example: COLUMNS=10 CLASSES=10 PACK=2 TEAM=32 IGNORED=-1

constexpr int STRIDE = TEAM * PACK;

INLINE Floats<PACK> scores_at(const bf16* row, int column) {
  Floats<PACK> scores = load<PACK>(row + column);
  if (column + PACK > CLASSES) {
    UNROLL for (int k = 0; k < PACK; k++) scores[k] = column + k < CLASSES ? scores[k] : LOWEST;
  }
  return scores;
}

KERNEL(TEAM) cross_entropy(bf16* logits, const int* targets, float scale, float* losses) {
  bf16* row = logits + (i64)blockIdx.x * COLUMNS;
  int target = targets[blockIdx.x], column = threadIdx.x * PACK;
  if (target == IGNORED) {
    for (; column < COLUMNS; column += STRIDE) store(row + column, Floats<PACK>{});
    if (threadIdx.x == 0) losses[blockIdx.x] = 0;
    return;
  }
  float top = LOWEST, total = 0;
  for (; column < COLUMNS; column += STRIDE) {
    Floats<PACK> scores = scores_at(row, column);
    float last_top = top;
    UNROLL for (int k = 0; k < PACK; k++) top = fmaxf(top, scores[k]);
    total *= __expf(last_top - top);
    UNROLL for (int k = 0; k < PACK; k++) total += __expf(scores[k] - top);
  }
  float row_top = over_team<TEAM>(top, Largest{});
  total = over_team<TEAM>(total * __expf(top - row_top));
  float share = scale / total;
  // Backwards, because what was read last is the likeliest to be in the cache still.
  for (column -= STRIDE; column >= 0; column -= STRIDE) {
    Floats<PACK> scores = scores_at(row, column);
    bool has_target = column <= target && target < column + PACK;
    if (has_target) losses[blockIdx.x] = logf(total) + (row_top - row[target]);
    UNROLL for (int k = 0; k < PACK; k++) scores[k] = __expf(scores[k] - row_top) * share;
    if (has_target) {
      UNROLL for (int k = 0; k < PACK; k++) scores[k] -= column + k == target ? scale : 0;
    }
    store(row + column, scores);
  }
}
