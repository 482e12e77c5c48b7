// What the loader asks of the libraries. It asks the baseline one which to register.

#include "byte_dot.h"
#include "pairs.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern "C" {

// The instruction sets that this processor runs, best first.
[[gnu::visibility("default")]] const char* portakern_instruction_sets() {
#if defined(__x86_64__)
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512vnni");
    return avx512 ? "avx512 avx2 baseline" : "avx2 baseline";
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return "neon baseline";
#elif defined(__aarch64__) && defined(__APPLE__)
  return "neon baseline";
#endif
  return "baseline";
}

// Those that this library multiplies faster than float32, on this processor.
[[gnu::visibility("default")]] const char* portakern_fast_formats() {
  if (portakern::Levels::kDepth < 4) return "";
  return portakern::HasPairDot() ? "bfloat16 int8" : "int8";
}

// Whether these kernels have been timed against XLA's on a processor like this one.
[[gnu::visibility("default")]] int portakern_is_measured() {
#if defined(__AVX2__) && !defined(SIMDE_VERSION)
  return __builtin_cpu_is("amd") ? 1 : 0;
#else
  return 0;
#endif
}

[[gnu::visibility("default")]] const char* portakern_jaxlib_version() {
  return PORTAKERN_JAXLIB_VERSION;
}
}
