// Looking tokens up in a table, and adding their gradients back into it.
// Example: WIDTH=768 PACK=8
// Example: WIDTH=21 PACK=1

KERNEL(256) embed(const int* tokens, const float* table, const float* positions, bf16* out,
                  i64 rows, i64 context) {
  i64 at = thread_in_grid() * PACK, row = at / WIDTH, column = at % WIDTH;
  if (row >= rows) return;
  Floats<PACK> vector = load<PACK>(table + (i64)tokens[row] * WIDTH + column);
  if (positions) {
    Floats<PACK> added = load<PACK>(positions + row % context * WIDTH + column);
    UNROLL for (int k = 0; k < PACK; k++) vector[k] += added[k];
  }
  store(out + at, vector);
}

KERNEL(256) add_in_any_order(const int* tokens, const bf16* dx, float* dtable, i64 rows) {
  i64 at = thread_in_grid(), row = at / WIDTH;
  if (row < rows) atomicAdd(dtable + (i64)tokens[row] * WIDTH + at % WIDTH, (float)dx[at]);
}

// One of each token's rows becomes its owner. Which one wins does not change the sums.
KERNEL(256) choose_owners(const int* tokens, int* owners, i64 rows) {
  i64 row = thread_in_grid();
  if (row < rows) owners[tokens[row]] = (int)row;
}

// A block for each row and run of 32 packs. An owner's warps share the search for its token.
KERNEL(512) add_in_order(const int* tokens, const int* owners, const bf16* dx, float* dtable,
                         i64 rows) {
  int token = tokens[blockIdx.x], column = (blockIdx.y * 32 + threadIdx.x) * PACK;
  if (owners[token] != (int)blockIdx.x) return;
  Floats<PACK> sum = {};
  for (i64 first = threadIdx.y * 32; first < rows; first += blockDim.y * 32) {
    i64 row = first + threadIdx.x;
    unsigned found = __ballot_sync(ALL_LANES, row < rows && tokens[row] == token);
    for (; found && column < WIDTH; found &= found - 1) {
      Floats<PACK> d = load<PACK>(dx + (first + __ffs(found) - 1) * WIDTH + column);
      UNROLL for (int k = 0; k < PACK; k++) sum[k] += d[k];
    }
  }
  sum = over_block_rows(sum);
  if (threadIdx.y > 0 || column >= WIDTH) return;
  UNROLL for (int k = 0; k < PACK; k++) dtable[(i64)token * WIDTH + column + k] += sum[k];
}
