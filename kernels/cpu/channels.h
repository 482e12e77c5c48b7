// Walks over the channels of an array that has them last.
#pragma once

#include "buffers.h"

namespace portakern {

// Calls `function(channel, count)` for each vector, with a constant count for the whole ones.
template <class Function>
PK_INLINE void ForEachVector(Range channels, Function function) {
  int64_t c = channels.begin;
  for (; c + kLanes <= channels.end; c += kLanes) {
    function(c, std::integral_constant<int64_t, kLanes>{});
  }
  if (c < channels.end) function(c, channels.end - c);
}

}  // namespace portakern
