// Runs a grid: one block at a time, with a fiber for each of its threads.
#undef _FORTIFY_SOURCE  // which forbids jumping to another stack
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#include "shim.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int STACK_BYTES = 1 << 16;

struct Fiber {
  jmp_buf place;
  Index index;
  Stop stop;
  bool started;
} fibers[1024];

jmp_buf scheduler;
int running, round_of_exchange;
unsigned long long exchanged[2][32];  // two, so that a fast lane cannot overwrite what a slow one needs
void (*kernel)(void**);
void** arguments;
const char* problem;

void run_kernels() {
  for (;;) {
    kernel(arguments);
    stop_thread(FINISHED);
  }
}

void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, run_kernels, 0);
  fiber.started = true;
  setcontext(&context);
}

void resume(int thread) {
  running = thread;
  threadIdx = fibers[thread].index;
  if (_setjmp(scheduler)) return;
  if (!fibers[thread].started) start(fibers[thread]);
  _longjmp(fibers[thread].place, 1);
}

// As far as the next barrier, while the other warps stand still.
void run_warp(int first, int lanes, bool backwards) {
  for (int exchanging = 1; exchanging; round_of_exchange++) {
    exchanging = 0;
    for (int n = 0; n < lanes; n++) {
      int thread = first + (backwards ? lanes - 1 - n : n);
      if (fibers[thread].stop == FINISHED) continue;
      resume(thread);
      exchanging += fibers[thread].stop == AT_EXCHANGE;
    }
    if (exchanging % 32) fault("only part of a warp reached a shuffle or a vote");
  }
}

void run_block(int threads, bool backwards) {
  int warps = (threads + 31) / 32;
  for (int thread = 0; thread < threads; thread++) fibers[thread].stop = AT_BARRIER;
  for (int waiting = threads; waiting;) {
    for (int n = 0; n < warps; n++) {
      int first = 32 * (backwards ? warps - 1 - n : n);
      run_warp(first, threads - first < 32 ? threads - first : 32, backwards);
    }
    waiting = 0;
    for (int thread = 0; thread < threads; thread++) waiting += fibers[thread].stop == AT_BARRIER;
    if (waiting % threads) fault("only part of a block reached a barrier");
  }
}

Index index_in(Index extent, unsigned long long n) {
  return {unsigned(n % extent.x), unsigned(n / extent.x % extent.y), unsigned(n / extent.x / extent.y)};
}

}  // namespace

extern "C" {

void fault(const char* what) { problem = problem ? problem : what; }

// What -fsanitize=alignment calls. The access itself could crash, so the thread is given up.
void __ubsan_handle_type_mismatch_v1(void*, void*) {
  fault("a misaligned address");
  fibers[running].started = false;
  stop_thread(FINISHED);
}

void stop_thread(Stop why) {
  fibers[running].stop = why;
  if (!_setjmp(fibers[running].place)) _longjmp(scheduler, 1);
}

const unsigned long long* exchange(unsigned long long value) {
  unsigned long long* all = exchanged[round_of_exchange & 1];
  all[running % 32] = value;
  stop_thread(AT_EXCHANGE);
  return all;
}

// Returns what went wrong, if anything.
const char* launch(void (*entry)(void**), void** values, const Index* grid_and_block, bool backwards) {
  kernel = entry, arguments = values, problem = nullptr;
  gridDim = grid_and_block[0], blockDim = grid_and_block[1];
  int threads = blockDim.x * blockDim.y * blockDim.z;
  for (int thread = 0; thread < threads; thread++) fibers[thread].index = index_in(blockDim, thread);
  unsigned long long blocks = 1ull * gridDim.x * gridDim.y * gridDim.z;
  for (unsigned long long n = 0; n < blocks && !problem; n++) {
    blockIdx = index_in(gridDim, backwards ? blocks - 1 - n : n);
    run_block(threads, backwards);
  }
  return problem;
}
}
