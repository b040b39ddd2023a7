// RMS-normed queries and keys with rotary positions. LANES threads share a head's two halves.
// Example: HEADS=12 HALF=32 CONTEXT=1024 PACK=8 LANES=4 EPSILON=1e-06
// Example: HEADS=3 HALF=35 CONTEXT=71 PACK=1 LANES=32 EPSILON=1e-06

constexpr int SHARE = (HALF / PACK + LANES - 1) / LANES;

// This thread's part of one query or key. Past the last of them a thread holds zeros.
struct Place {
  i64 head = thread_in_grid() / LANES, row = head / (2 * HEADS);
  i64 start = (row * HEADS + head) * 2 * HALF;  // each row also has HEADS values to pass over
  bool exists;
  INLINE Place(i64 rows) : exists(row < rows) {}
  INLINE int column(int p) const { return (p * LANES + threadIdx.x % LANES) * PACK; }
  INLINE bool has(int p) const { return exists && column(p) < HALF; }
};

struct Halves {
  Floats<PACK> a[SHARE] = {}, b[SHARE] = {};

  INLINE Halves(const bf16* qkv, const Place& place) {
    UNROLL for (int p = 0; p < SHARE; p++) {
      if (!place.has(p)) continue;
      a[p] = load<PACK>(qkv + place.start + place.column(p));
      b[p] = load<PACK>(qkv + place.start + HALF + place.column(p));
    }
  }

  INLINE float mean_product(const Halves& other) const {
    float sum = 0;
    UNROLL for (int p = 0; p < SHARE; p++)
      UNROLL for (int k = 0; k < PACK; k++) sum += a[p][k] * other.a[p][k] + b[p][k] * other.b[p][k];
    return over_lanes<LANES>(sum) * (0.5f / HALF);
  }

  // Scale, turn forwards (1) or back (-1), and store.
  INLINE void turn(float scale, float way, const float* turns, bf16* qkv, const Place& place) const {
    UNROLL for (int p = 0; p < SHARE; p++) {
      if (!place.has(p)) continue;
      const float* angles = turns + place.row % CONTEXT * 2 * HALF + place.column(p);
      Floats<PACK> cosines = load<PACK>(angles), sines = load<PACK>(angles + HALF), first, second;
      UNROLL for (int k = 0; k < PACK; k++) {
        first[k] = scale * (a[p][k] * cosines[k] - way * b[p][k] * sines[k]);
        second[k] = scale * (b[p][k] * cosines[k] + way * a[p][k] * sines[k]);
      }
      store(qkv + place.start + place.column(p), first);
      store(qkv + place.start + HALF + place.column(p), second);
    }
  }
};

KERNEL(256) rotate(bf16* qkv, const float* turns, float* scales, i64 rows) {
  Place place(rows);
  Halves x(qkv, place);
  float scale = rsqrtf(x.mean_product(x) + (float)EPSILON);
  if (place.exists && threadIdx.x % LANES == 0) scales[place.head] = scale;
  x.turn(scale, 1, turns, qkv, place);
}

KERNEL(256) rotate_grad(const bf16* qkv, const float* turns, const float* scales, bf16* dqkv,
                        i64 rows) {
  Place place(rows);
  Halves x(qkv, place), d(dqkv, place);
  // A rotation keeps dot products, so the norm's gradient can use the rotated vectors.
  float along = x.mean_product(d);
  if (!place.exists) return;
  UNROLL for (int p = 0; p < SHARE; p++) {
    UNROLL for (int k = 0; k < PACK; k++) {
      d.a[p][k] -= along * x.a[p][k];
      d.b[p][k] -= along * x.b[p][k];
    }
  }
  d.turn(scales[place.head], -1, turns, dqkv, place);
}
