// Additions to a product's result, whose rows have COLUMNS values.
// Example: COLUMNS=768 PACK=8
// Example: COLUMNS=21 PACK=1

KERNEL(256) add_bias(bf16* x, const bf16* bias, i64 size) {
  i64 at = thread_in_grid() * PACK;
  if (at >= size) return;
  Floats<PACK> values = load<PACK>(x + at), added = load<PACK>(bias + at % COLUMNS);
  UNROLL for (int k = 0; k < PACK; k++) values[k] += added[k];
  store(x + at, values);
}

KERNEL(256) polynomial_step(bf16* square, const bf16* gram, float a, float b, i64 size) {
  i64 at = thread_in_grid() * PACK;
  if (at >= size) return;
  int diagonal = at / COLUMNS % COLUMNS - at % COLUMNS;
  Floats<PACK> values = load<PACK>(square + at), added = load<PACK>(gram + at);
  UNROLL for (int k = 0; k < PACK; k++) values[k] += b * added[k] + (k == diagonal ? a : 0);
  store(square + at, values);
}
