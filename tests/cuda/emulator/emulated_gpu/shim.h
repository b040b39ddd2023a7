// Lets a C++ compiler read the kernels. threads.cpp runs them.
#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

struct Index { unsigned x, y, z; };
enum Stop { FINISHED, AT_BARRIER, AT_EXCHANGE };

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void stop_thread(Stop);
// Gives what every lane of the warp passed.
const unsigned long long* exchange(unsigned long long);
void fault(const char*);
}

inline void __syncthreads() { stop_thread(AT_BARRIER); }

template <class T> T __shfl_xor_sync(unsigned, T value, int gap) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  const unsigned long long* all = exchange(bits);
  unsigned lane = (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
  __builtin_memcpy(&value, all + (lane ^ gap), sizeof(T));
  return value;
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned long long* all = exchange(vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; lane++) votes |= all[lane] << lane;
  return votes;
}

template <class T> T atomicAdd(T* to, T value) {
  T before = *to;
  *to += value;
  return before;
}

inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
inline float fabs(float x) { return __builtin_fabsf(x); }
inline double fabs(double x) { return __builtin_fabs(x); }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
#define sqrtf __builtin_sqrtf
#define floorf __builtin_floorf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define logf __builtin_logf
#define __expf __builtin_expf

// These two are PTX instructions on a GPU.
#define fast_tanh __builtin_tanhf
inline unsigned round_to_bf16_pair(float low, float high) {
  auto round = [](float x) {
    unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

// Calls a kernel on an array of pointers to its arguments, as the driver does.
template <class... Rest> struct Unpack {
  template <class Kernel, class... Done> static void call(Kernel kernel, void**, Done... done) {
    kernel(done...);
  }
};
template <class First, class... Rest> struct Unpack<First, Rest...> {
  template <class Kernel, class... Done> static void call(Kernel kernel, void** next, Done... done) {
    Unpack<Rest...>::call(kernel, next + 1, done..., *(First*)*next);
  }
};
template <class... Types> void call(void (*kernel)(Types...), void** arguments) {
  Unpack<Types...>::call(kernel, arguments);
}
template <class... Types> const char* signature(void (*)(Types...)) { return __PRETTY_FUNCTION__; }
