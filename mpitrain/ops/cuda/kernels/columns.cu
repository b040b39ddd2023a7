// Sums down columns. A block is 32 packs wide.
// Example: T=bf16 PACK=8 JOINS=3
// Example: T=float PACK=1 JOINS=100

// Of the rows `first`, `first + step` and so on, which are `stride` values apart.
template <int N, class Value>
INLINE void sum_down(const Value* x, float* out, i64 first, i64 step, i64 rows, i64 stride,
                     i64 columns) {
  i64 column = thread_in_grid() * N;
  Floats<N> sum = {};
  if (column < columns) {
    _Pragma("unroll 4") for (i64 row = first; row < rows; row += step) {
      Floats<N> values = load<N>(x + row * stride + column);
      UNROLL for (int k = 0; k < N; k++) sum[k] += values[k];
    }
  }
  sum = over_block_rows(sum);
  if (threadIdx.y == 0 && column < columns) store(out + column, sum);
}

// Writes row blockIdx.y of the result.
KERNEL(512) sum_rows(const T* x, float* out, i64 rows, i64 columns) {
  i64 first = blockIdx.y * blockDim.y + threadIdx.y, step = gridDim.y * blockDim.y;
  sum_down<PACK>(x, out + blockIdx.y * columns, first, step, rows, columns, columns);
}

struct Join {
  const float* partials;
  float* out;
  i64 rows, stride, columns;
};
struct Joins {
  Join each[JOINS];
};

// Does join blockIdx.y. The grid is as wide as the widest. Were `joins` not marked constant, each
// thread would copy it all to index it.
KERNEL(512) join_rows(const __grid_constant__ Joins joins) {
  Join join = joins.each[blockIdx.y];
  if (blockIdx.x * blockDim.x >= join.columns) return;
  sum_down<1>(join.partials, join.out, threadIdx.y, blockDim.y, join.rows, join.stride, join.columns);
}
