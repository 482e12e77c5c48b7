// A stable sort of integers.
#pragma once

#include <cstdint>

#include "parallel.h"

namespace portakern {

// For each of `rows` rows of `size` keys, writes their indices from the least key to the greatest.
void Argsort(const Workers& workers, const int32_t* keys, int64_t rows, int64_t size,
             int32_t* order);

}  // namespace portakern
