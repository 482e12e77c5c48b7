// A hint to the operating system.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace portakern {

// XLA allocates a program's temporaries anew at each call, and malloc maps large blocks afresh. So
// a kernel's result would take a page fault for every 4 KiB, at about the cost of computing it.
// Most Linux systems give huge pages only to those who ask, as NumPy does for its arrays.
inline void PreferHugePages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < kHugePage / 2) return;
  // The pages at the ends are shared with the neighbouring buffers, whose contents do not change.
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t before = start % kHugePage;
  const uintptr_t pages = (before + bytes + kHugePage - 1) / kHugePage;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside the buffer
  madvise(reinterpret_cast<void*>(start - before), pages * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace portakern
