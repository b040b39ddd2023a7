// Batch norm and pooling, on rows of CHANNELS values. T is the type that `normalize` reads.
// Example: CHANNELS=64 PACK=8 T=bf16 EPSILON=1e-5 SHARE=0.1
// Example: CHANNELS=3 PACK=1 T=float EPSILON=1e-5 SHARE=0.1

#define EACH UNROLL for (int k = 0; k < PACK; k++)
typedef Floats<PACK> Values;

// The caller's rows, in a grid whose threads each keep to one pack of channels.
#define OWN_ROWS                                                                   \
  _Pragma("unroll 4") for (i64 row = blockIdx.y * blockDim.y + threadIdx.y; row < rows; \
                           row += gridDim.y * blockDim.y)

INLINE Values reciprocal_deviations(const float* moments, int channel) {
  Values values = load<PACK>(moments + CHANNELS + channel);
  EACH values[k] = rsqrtf(values[k] + (float)EPSILON);
  return values;
}

// Row blockIdx.y of `partials` gets the block's two sums for each channel.
INLINE void store_partials(float* partials, int channel, Values first, Values second) {
  first = over_block_rows(first);
  second = over_block_rows(second);
  if (threadIdx.y > 0 || channel >= CHANNELS) return;
  store(partials + 2 * blockIdx.y * CHANNELS + channel, first);
  store(partials + (2 * blockIdx.y + 1) * CHANNELS + channel, second);
}

// Offsets from the first row, so that a large mean costs the variance no digits.
KERNEL(512) sum_offsets(const bf16* x, float* partials, i64 rows) {
  int channel = thread_in_grid() * PACK;
  Values plain = {}, squared = {};
  if (channel < CHANNELS) {
    Values origin = load<PACK>(x + channel);
    OWN_ROWS {
      Values values = load<PACK>(x + row * CHANNELS + channel);
      EACH {
        float offset = values[k] - origin[k];
        plain[k] += offset;
        squared[k] += offset * offset;
      }
    }
  }
  store_partials(partials, channel, plain, squared);
}

// `moments` comes in holding the sums of the offsets and of their squares.
KERNEL(256) finish_moments(const bf16* x, float* moments, float* running, i64 rows) {
  int mean_at = thread_in_grid(), variance_at = CHANNELS + mean_at;
  if (mean_at >= CHANNELS) return;
  float offset = moments[mean_at] / rows, variance = moments[variance_at] / rows - offset * offset;
  if (variance < 0) variance = 0;
  float mean = x[mean_at] + offset, unbiased = variance * rows / (rows > 1 ? rows - 1 : 1);
  moments[mean_at] = mean;
  moments[variance_at] = variance;
  running[mean_at] += (float)SHARE * (mean - running[mean_at]);
  running[variance_at] += (float)SHARE * (unbiased - running[variance_at]);
}

KERNEL(512) normalize(const T* x, const float* moments, const float* gain, const float* bias,
                      const bf16* skip, bf16* out, i64 relu, i64 rows) {
  int channel = thread_in_grid() * PACK;
  if (channel >= CHANNELS) return;
  Values mean = load<PACK>(moments + channel), scale = reciprocal_deviations(moments, channel);
  Values gains = load<PACK>(gain + channel), shift = load<PACK>(bias + channel);
  EACH scale[k] *= gains[k];
  OWN_ROWS {
    i64 at = row * CHANNELS + channel;
    Values values = load<PACK>(x + at), added = skip ? load<PACK>(skip + at) : Values{};
    EACH {
      values[k] = (values[k] - mean[k]) * scale[k] + shift[k] + added[k];
      if (relu && values[k] < 0) values[k] = 0;  // keeps a NaN
    }
    store(out + at, values);
  }
}

// Applies the ReLU's mask to `dout`, and sums the gradients of the bias and of the gain.
KERNEL(512) sum_gradients(bf16* dout, const bf16* x, const float* moments, const bf16* rectified,
                          float* partials, i64 rows) {
  int channel = thread_in_grid() * PACK;
  Values dbias = {}, dgain = {};
  if (channel < CHANNELS) {
    Values mean = load<PACK>(moments + channel), scale = reciprocal_deviations(moments, channel);
    OWN_ROWS {
      i64 at = row * CHANNELS + channel;
      Values d = load<PACK>(dout + at), values = load<PACK>(x + at);
      if (rectified) {
        Values out = load<PACK>(rectified + at);
        EACH d[k] *= out[k] > 0;
        store(dout + at, d);
      }
      EACH {
        dbias[k] += d[k];
        dgain[k] += d[k] * (values[k] - mean[k]) * scale[k];
      }
    }
  }
  store_partials(partials, channel, dbias, dgain);
}

KERNEL(512) normalize_grad(const bf16* dout, bf16* x, const float* moments, const float* gain,
                           const float* dgain, const float* dbias, i64 rows) {
  int channel = thread_in_grid() * PACK;
  if (channel >= CHANNELS) return;
  Values mean = load<PACK>(moments + channel), scale = reciprocal_deviations(moments, channel);
  Values shift = load<PACK>(dbias + channel), stretch = load<PACK>(dgain + channel);
  Values gains = load<PACK>(gain + channel);
  float each_row = 1.f / rows;
  EACH {
    shift[k] *= each_row;
    stretch[k] *= scale[k] * each_row;
    scale[k] *= gains[k];
  }
  OWN_ROWS {
    i64 at = row * CHANNELS + channel;
    Values d = load<PACK>(dout + at), values = load<PACK>(x + at);
    EACH d[k] = (d[k] - shift[k] - (values[k] - mean[k]) * stretch[k]) * scale[k];
    store(x + at, d);
  }
}

KERNEL(256) pool(const bf16* x, bf16* out, i64 pixels, i64 size) {
  i64 at = thread_in_grid() * PACK;
  if (at >= size) return;
  x += at / CHANNELS * pixels * CHANNELS + at % CHANNELS;
  Values sum = {};
  _Pragma("unroll 4") for (i64 pixel = 0; pixel < pixels; pixel++) {
    Values values = load<PACK>(x + pixel * CHANNELS);
    EACH sum[k] += values[k];
  }
  EACH sum[k] /= pixels;
  store(out + at, sum);
}

KERNEL(256) pool_grad(const bf16* dout, bf16* dx, i64 pixels, i64 size) {
  i64 at = thread_in_grid() * PACK;
  if (at >= size) return;
  Values values = load<PACK>(dout + at / CHANNELS / pixels * CHANNELS + at % CHANNELS);
  EACH values[k] /= pixels;
  store(dx + at, values);
}

KERNEL(256) add(bf16* x, const bf16* other, i64 size) {
  i64 at = thread_in_grid() * PACK;
  if (at >= size) return;
  Values values = load<PACK>(x + at), added = load<PACK>(other + at);
  EACH values[k] += added[k];
  store(x + at, values);
}
