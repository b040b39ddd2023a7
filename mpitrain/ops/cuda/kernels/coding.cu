// The narrow wires' codes, byte for byte as the CPU makes them. 16 threads share a block of 64.
// Example: BITS=16
// Example: BITS=8
// Example: BITS=4
// Example: BITS=2

constexpr int LENGTH = 8 * BITS;  // code bytes in a block, which its scale follows
constexpr int OWN_BYTES = LENGTH / 16;
constexpr float MIDDLE = BITS == 2 ? 1.5f : (1 << (BITS - 1)) - 1;
constexpr unsigned INFINITY_BITS = 0x7f800000u, NAN_HALF = 0x7fc0u;

// The hardware's own rounding has another NaN.
INLINE unsigned to_half(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? NAN_HALF : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}
INLINE float from_half(unsigned half) { return __uint_as_float(half << 16); }

KERNEL(256) encode(const float* values, unsigned char* codes, float* residual, i64 blocks) {
  i64 block = thread_in_grid() / 16, first = block * 64 + threadIdx.x % 16;
  float held[4];
  UNROLL for (int q = 0; q < 4; q++) held[q] = block < blocks ? values[first + 16 * q] : 0;
#if BITS == 16
  if (block >= blocks) return;
  UNROLL for (int q = 0; q < 4; q++) {
    unsigned half = to_half(held[q]);
    ((unsigned short*)codes)[first + 16 * q] = half;
    residual[first + 16 * q] = held[q] - from_half(half);
  }
#else
  // Magnitudes compare as integers, where NaN is above infinity and cannot get lost.
  unsigned largest = 0, bytes[OWN_BYTES] = {};
  float squares = 0;
  UNROLL for (int q = 0; q < 4; q++) {
    largest = Largest{}(largest, __float_as_uint(held[q]) & 0x7fffffffu);
    squares += held[q] * held[q];
  }
  largest = over_lanes<16>(largest, Largest{});
  float wanted = BITS == 2 ? sqrtf(over_lanes<16>(squares) / 64) : __uint_as_float(largest) / MIDDLE;
  if (block >= blocks) return;
  unsigned half = largest >= INFINITY_BITS ? NAN_HALF : to_half(wanted);
  float scale = from_half(half), divisor = scale > 1e-36f ? scale : 1;
  UNROLL for (int q = 0; q < 4; q++) {
    float level = fminf(fmaxf(floorf(held[q] / divisor + (MIDDLE + 0.5f)), 0), 2 * MIDDLE);
    bytes[q % OWN_BYTES] |= (unsigned)level << (q / OWN_BYTES * BITS);
    residual[first + 16 * q] = held[q] - (level - MIDDLE) * scale;
  }
  unsigned char* ours = codes + block * (LENGTH + 2);
  UNROLL for (int j = 0; j < OWN_BYTES; j++) ours[threadIdx.x % 16 + 16 * j] = bytes[j];
  if (threadIdx.x % 16 == 0) ours[LENGTH] = half, ours[LENGTH + 1] = half >> 8;
#endif
}

KERNEL(256) decode(const unsigned char* codes, float* values, i64 blocks) {
  i64 block = thread_in_grid() / 16, first = block * 64 + threadIdx.x % 16;
  if (block >= blocks) return;
  float decoded[4];
  UNROLL for (int q = 0; q < 4; q++) {
#if BITS == 16
    decoded[q] = from_half(((const unsigned short*)codes)[first + 16 * q]);
#else
    const unsigned char* ours = codes + block * (LENGTH + 2);
    unsigned byte = ours[threadIdx.x % 16 + 16 * (q % OWN_BYTES)];
    float level = byte >> (q / OWN_BYTES * BITS) & ((1 << BITS) - 1);
    decoded[q] = (level - MIDDLE) * from_half(ours[LENGTH] | ours[LENGTH + 1] << 8);
#endif
  }
  UNROLL for (int q = 0; q < 4; q++) values[first + 16 * q] = decoded[q];
}
