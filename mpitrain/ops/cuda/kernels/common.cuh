// Put before every kernel file. It includes no CUDA header, so a file compiles in a blink.
// A kernel's parameters are pointers, structs, i64 for whole numbers and float for the others.

typedef long long i64;

// Takes the most threads in a block and, optionally, how many blocks must fit on a processor.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float LOWEST = -3e38f;  // finite, so that LOWEST - LOWEST is a number

#ifdef __CUDACC__
INLINE unsigned round_to_bf16_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
#endif

struct bf16 {
  unsigned short bits;
  bf16() = default;
  INLINE bf16(float x) : bits((unsigned short)round_to_bf16_pair(x, 0.f)) {}
  INLINE operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

// N neighbouring values, which move in as few memory accesses as possible.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];
  INLINE T& operator[](int k) { return values[k]; }
  INLINE const T& operator[](int k) const { return values[k]; }
};
template <int N> using Floats = Pack<float, N>;

template <int N, class T> INLINE Pack<T, N> load(const T* from) { return *(const Pack<T, N>*)from; }

template <int N> INLINE Floats<N> load(const bf16* from) {
  Floats<N> wide;
  if constexpr (N == 1) {
    wide[0] = *from;
  } else {
    auto pairs = load<N / 2>((const unsigned*)from);
    UNROLL for (int k = 0; k < N / 2; k++) {
      wide[2 * k] = __uint_as_float(pairs[k] << 16);
      wide[2 * k + 1] = __uint_as_float(pairs[k] & 0xffff0000u);
    }
  }
  return wide;
}

template <int N, class T> INLINE void store(T* to, const Pack<T, N>& pack) {
  *(Pack<T, N>*)to = pack;
}

template <int N> INLINE void store(bf16* to, const Floats<N>& wide) {
  if constexpr (N == 1) {
    *to = wide[0];
  } else {
    Pack<unsigned, N / 2> pairs;
    UNROLL for (int k = 0; k < N / 2; k++) pairs[k] = round_to_bf16_pair(wide[2 * k], wide[2 * k + 1]);
    store((unsigned*)to, pairs);
  }
}

INLINE i64 thread_in_grid() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// The last blocks go first: the product before has just left their values in the cache.
INLINE i64 thread_from_the_end() {
  return (i64)(gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x;
}

// The reductions below run in a fixed order, and give every thread that takes part the result.
struct Sum {
  template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};
struct Largest {
  template <class T> INLINE T operator()(T a, T b) const { return a > b ? a : b; }
};

// Over each run of `lanes` threads, a power of two up to 32. The whole warp must call.
template <int lanes, class T, class Join = Sum> INLINE T over_lanes(T x, Join join = {}) {
  UNROLL for (int gap = lanes / 2; gap; gap /= 2) x = join(x, __shfl_xor_sync(ALL_LANES, x, gap));
  return x;
}

// Over each run of `threads`, which is blockDim.x and a multiple of 32. The whole block must call.
template <int threads, class T, class Join = Sum> INLINE T over_team(T x, Join join = {}) {
  x = over_lanes<32>(x, join);
  if constexpr (threads > 32) {
    __shared__ T of_warp[32];
    T* ours = of_warp + threadIdx.y * (threads / 32);
    __syncthreads();
    if (threadIdx.x % 32 == 0) ours[threadIdx.x / 32] = x;
    __syncthreads();
    x = ours[0];
    UNROLL for (int warp = 1; warp < threads / 32; warp++) x = join(x, ours[warp]);
  }
  return x;
}

// Over the threads that share a threadIdx.x, in a block of at most 512. The whole block must call,
// and only those with threadIdx.y == 0 get the sum.
template <int N> INLINE Floats<N> over_block_rows(Floats<N> x) {
  __shared__ Floats<N> of_thread[512];
  __syncthreads();
  of_thread[threadIdx.y * blockDim.x + threadIdx.x] = x;
  __syncthreads();
  if (threadIdx.y == 0) {
    for (unsigned y = 1; y < blockDim.y; y++) {
      Floats<N> other = of_thread[y * blockDim.x + threadIdx.x];
      UNROLL for (int k = 0; k < N; k++) x[k] += other[k];
    }
  }
  return x;
}
