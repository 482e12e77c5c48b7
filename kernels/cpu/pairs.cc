#include "pairs.h"

#if defined(PK_PAIR_DOT) && defined(__x86_64__)
#include <cpuid.h>
#elif defined(PK_PAIR_DOT)
#include <sys/auxv.h>
#endif

namespace portakern {

bool HasPairDot() {
#if defined(PK_PAIR_DOT) && defined(__x86_64__)
  static const bool has_it = [] {
    constexpr unsigned kAvx512Bf16 = 1U << 5;
    unsigned features = 0, unused = 0;
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    // Intel's processors run it on fewer ports than a float32 product, and it has not been timed
    // there.
    return (features & kAvx512Bf16) != 0 && __builtin_cpu_is("amd");
  }();
  return has_it;
#elif defined(PK_PAIR_DOT)
  constexpr uint64_t kBf16 = 1U << 14;
  return (getauxval(AT_HWCAP2) & kBf16) != 0;
#else
  return false;
#endif
}

}  // namespace portakern
