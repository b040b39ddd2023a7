// Sums of whole vectors of T, in two fixed stages, so that they repeat bit for bit.
// Example: T=float PACK=4 OUT=bf16
// Example: T=double PACK=1 OUT=double

// Vector blockIdx.y of several, each `size` long, gets a row of `partials` with a value a block.
KERNEL(256) square_parts(const T* x, const T* minus, double* partials, i64 size) {
  i64 start = blockIdx.y * size, stride = (i64)gridDim.x * 256 * PACK;
  T sum = 0;
  _Pragma("unroll 4") for (i64 at = thread_in_grid() * PACK; at < size; at += stride) {
    Pack<T, PACK> values = load<PACK>(x + start + at), taken = {};
    if (minus) taken = load<PACK>(minus + start + at);
    UNROLL for (int k = 0; k < PACK; k++) sum += (values[k] - taken[k]) * (values[k] - taken[k]);
  }
  double of_block = over_team<256>((double)sum);
  if (threadIdx.x == 0) partials[blockIdx.y * gridDim.x + blockIdx.x] = of_block;
}

template <int threads, class Value> INLINE double sum_in_block(const Value* x, i64 size) {
  double sum = 0;
  _Pragma("unroll 4") for (i64 at = threadIdx.x; at < size; at += threads) sum += x[at];
  return over_team<threads>(sum);
}

KERNEL(256) join_parts(const double* partials, OUT* out, i64 parts) {
  double sum = sum_in_block<256>(partials, parts);
  if (threadIdx.x == 0) *out = sum;
}

KERNEL(1024) total(const T* x, OUT* out, float scale, i64 size) {
  double sum = sum_in_block<1024>(x, size);
  if (threadIdx.x == 0) *out = scale * sum;
}

// Launched on the grid that `square_parts` had.
KERNEL(256) normalize(const T* x, const double* partials, OUT* out, i64 size) {
  T scale = 1 / (sqrt(sum_in_block<256>(partials + blockIdx.y * gridDim.x, gridDim.x)) + 1e-7);
  i64 start = blockIdx.y * size, stride = (i64)gridDim.x * 256 * PACK;
  for (i64 at = thread_in_grid() * PACK; at < size; at += stride) {
    Pack<T, PACK> values = load<PACK>(x + start + at);
    UNROLL for (int k = 0; k < PACK; k++) values[k] *= scale;
    store(out + start + at, values);
  }
}
