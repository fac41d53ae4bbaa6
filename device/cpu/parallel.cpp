#include "device/cpu/parallel.hpp"

#include <omp.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif
#if defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>
#endif

namespace zerort {
namespace {

#if defined(__x86_64__)
constexpr std::uint64_t kStrictMode = 0x1F80;
std::uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kStrictMode = 0;
std::uint64_t float_mode() {
  std::uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "zerort can set the floating-point mode on x86-64 and AArch64 only"
#endif

// ThreadSanitizer cannot see libgomp's fork and join, so it is told of them.
void happens_before([[maybe_unused]] void* point) {
#if defined(__SANITIZE_THREAD__)
  __tsan_release(point);
#endif
}
void happens_after([[maybe_unused]] void* point) {
#if defined(__SANITIZE_THREAD__)
  __tsan_acquire(point);
#endif
}

void run_strictly(void (*body)(const void*, int, int), const void* context, int thread, int team) {
  const StrictFloats strict;
  body(context, thread, team);
}

}  // namespace

StrictFloats::StrictFloats() : saved_mode_(float_mode()) { set_float_mode(kStrictMode); }

StrictFloats::~StrictFloats() { set_float_mode(saved_mode_); }

__attribute__((no_sanitize("thread"))) void run_team(int threads,
                                                     void (*body)(const void*, int, int),
                                                     const void* context) {
  if (threads == 1) return run_strictly(body, context, 0, 1);
  char fork = 0;
  char join = 0;
  happens_before(&fork);
#pragma omp parallel num_threads(threads)
  {
    happens_after(&fork);
    run_strictly(body, context, omp_get_thread_num(), omp_get_num_threads());
    happens_before(&join);
  }
  happens_after(&join);
}

}  // namespace zerort
