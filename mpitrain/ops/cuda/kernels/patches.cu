// Copies between images and patches: a row for each pixel, of everything its kernel covers.
// Example: HEIGHT=32 WIDTH=32 CHANNELS=64 SIDE=3 STRIDE=2 PACK=8
// Example: HEIGHT=28 WIDTH=27 CHANNELS=1 SIDE=5 STRIDE=1 PACK=1

constexpr int DOWN = (HEIGHT + STRIDE - 1) / STRIDE, ACROSS = (WIDTH + STRIDE - 1) / STRIDE;
constexpr int PATCH = SIDE * SIDE * CHANNELS, MARGIN = SIDE / 2;

KERNEL(256) gather(const bf16* images, bf16* patches, i64 size) {
  i64 at = thread_in_grid() * PACK, pixel = at / PATCH;
  if (at >= size) return;
  int tap = at % PATCH / CHANNELS;
  int y = pixel / ACROSS % DOWN * STRIDE + tap / SIDE - MARGIN;
  int x = pixel % ACROSS * STRIDE + tap % SIDE - MARGIN;
  Floats<PACK> values = {};
  if (0 <= y && y < HEIGHT && 0 <= x && x < WIDTH) {
    i64 image = pixel / (DOWN * ACROSS);
    values = load<PACK>(images + ((image * HEIGHT + y) * WIDTH + x) * CHANNELS + at % CHANNELS);
  }
  store(patches + at, values);
}

// Each pixel collects from the patches that cover it, so the order of the sum is fixed.
KERNEL(256) scatter(const bf16* patches, bf16* images, i64 accumulate, i64 size) {
  i64 at = thread_in_grid() * PACK, pixel = at / CHANNELS, image = pixel / (HEIGHT * WIDTH);
  if (at >= size) return;
  int y = pixel / WIDTH % HEIGHT, x = pixel % WIDTH;
  Floats<PACK> sum = accumulate ? load<PACK>(images + at) : Floats<PACK>{};
  for (int tap = 0; tap < SIDE * SIDE; tap++) {
    int top = y + MARGIN - tap / SIDE, left = x + MARGIN - tap % SIDE;
    if (top < 0 || top >= HEIGHT || top % STRIDE) continue;
    if (left < 0 || left >= WIDTH || left % STRIDE) continue;
    i64 patch = (image * DOWN + top / STRIDE) * ACROSS + left / STRIDE;
    Floats<PACK> values = load<PACK>(patches + patch * PATCH + tap * CHANNELS + at % CHANNELS);
    UNROLL for (int k = 0; k < PACK; k++) sum[k] += values[k];
  }
  store(images + at, sum);
}
