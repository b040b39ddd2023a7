// Layer norm. A team of TEAM threads keeps a row in its registers; a block is several teams.
// Example: WIDTH=768 PACK=8 TEAM=96 EPSILON=1e-05
// Example: WIDTH=1001 PACK=1 TEAM=512 EPSILON=1e-05

constexpr int SHARE = (WIDTH / PACK + TEAM - 1) / TEAM;  // packs for each thread

INLINE int column_of(int p) { return (p * TEAM + threadIdx.x) * PACK; }

KERNEL(512) add_norm(const bf16* x, const bf16* branch, const float* gain, const float* bias,
                     bf16* total, bf16* out, float* stats, i64 rows) {
  i64 row = (i64)blockIdx.x * blockDim.y + threadIdx.y;
  Floats<PACK> held[SHARE] = {};
  float sum = 0, squares = 0;
  UNROLL for (int p = 0; p < SHARE; p++) {
    if (row >= rows || column_of(p) >= WIDTH) continue;
    i64 at = row * WIDTH + column_of(p);
    held[p] = load<PACK>(x + at);
    if (branch) {
      Floats<PACK> added = load<PACK>(branch + at);
      // Rounded now, so that the backward pass finds the values that these statistics are of.
      UNROLL for (int k = 0; k < PACK; k++) held[p][k] = bf16(held[p][k] + added[k]);
    }
    store(total + at, held[p]);
    UNROLL for (int k = 0; k < PACK; k++) sum += held[p][k];
  }
  float mean = over_team<TEAM>(sum) * (1.f / WIDTH);
  UNROLL for (int p = 0; p < SHARE; p++) {
    if (column_of(p) >= WIDTH) continue;
    UNROLL for (int k = 0; k < PACK; k++) squares += (held[p][k] - mean) * (held[p][k] - mean);
  }
  float scale = rsqrtf(over_team<TEAM>(squares) * (1.f / WIDTH) + (float)EPSILON);
  if (row >= rows) return;
  if (threadIdx.x == 0) stats[2 * row] = mean, stats[2 * row + 1] = scale;
  UNROLL for (int p = 0; p < SHARE; p++) {
    if (column_of(p) >= WIDTH) continue;
    Floats<PACK> gains = load<PACK>(gain + column_of(p)), result = {};
    if (bias) result = load<PACK>(bias + column_of(p));
    UNROLL for (int k = 0; k < PACK; k++) result[k] += (held[p][k] - mean) * scale * gains[k];
    store(out + row * WIDTH + column_of(p), result);
  }
}

// Each block leaves a row in `partials`: its part of the gain's gradient, then of the bias's.
KERNEL(512, SHARE == 1 ? 2 : 1) norm_grad(const bf16* dout, const bf16* total, const float* gain,
                                          const float* stats, bf16* dtotal, float* partials,
                                          i64 rows, i64 accumulate) {
  Floats<PACK> dgain[SHARE] = {}, dbias[SHARE] = {};
  for (i64 first = (i64)blockIdx.x * blockDim.y; first < rows; first += gridDim.x * blockDim.y) {
    i64 row = first + threadIdx.y;
    Floats<PACK> normed[SHARE], dnormed[SHARE], result[SHARE] = {};
    float scale = 0, shift = 0, stretch = 0;
    UNROLL for (int p = 0; p < SHARE; p++) {
      if (row >= rows || column_of(p) >= WIDTH) continue;
      i64 at = row * WIDTH + column_of(p);
      Floats<PACK> x = load<PACK>(total + at), d = load<PACK>(dout + at);
      Floats<PACK> gains = load<PACK>(gain + column_of(p));
      if (accumulate) result[p] = load<PACK>(dtotal + at);
      float mean = stats[2 * row];
      scale = stats[2 * row + 1];
      UNROLL for (int k = 0; k < PACK; k++) {
        normed[p][k] = (x[k] - mean) * scale;
        dnormed[p][k] = d[k] * gains[k];
        dgain[p][k] += d[k] * normed[p][k];
        dbias[p][k] += d[k];
        shift += dnormed[p][k];
        stretch += dnormed[p][k] * normed[p][k];
      }
    }
    shift = over_team<TEAM>(shift) * (1.f / WIDTH);
    stretch = over_team<TEAM>(stretch) * (1.f / WIDTH);
    UNROLL for (int p = 0; p < SHARE; p++) {
      if (row >= rows || column_of(p) >= WIDTH) continue;
      UNROLL for (int k = 0; k < PACK; k++)
        result[p][k] += (dnormed[p][k] - shift - normed[p][k] * stretch) * scale;
      store(dtotal + row * WIDTH + column_of(p), result[p]);
    }
  }
  float* ours = partials + (i64)blockIdx.x * 2 * WIDTH;
  UNROLL for (int p = 0; p < SHARE; p++) {
    Floats<PACK> gains = over_block_rows(dgain[p]), biases = over_block_rows(dbias[p]);
    if (threadIdx.y > 0 || column_of(p) >= WIDTH) continue;
    store(ours + column_of(p), gains);
    store(ours + WIDTH + column_of(p), biases);
  }
}
