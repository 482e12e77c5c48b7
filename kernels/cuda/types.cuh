// The types of the constants that a kernel is compiled for. Python writes their values into
// <constants.h>, once for each shape of call.
#pragma once

using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

constexpr int kLanes = 32;

enum class Stored { kBfloat16, kFloat16, kFloat32, kE8m0, kE4m3, kInt8 };
enum class Numbers { kIntegers, kMinifloats, kSigns, kTable };
enum class Shift { kNone, kZeroPoints, kOffsets };
enum class Activation { kNone, kSilu, kGelu, kGeluExact, kRelu };

// How a quantized weight is stored.
struct Kind {
  Numbers numbers;
  int bits;
  int exponent_bits;
  int tile_width;
  int group_size;
  int groups;
  int run;  // rows that never straddle two groups: a power of two, and at least 8
  Stored scales;
  Shift shift;
  Stored shifts;
};

// One of the weights that a launch multiplies by.
struct Part {
  int kind;  // an index into kKinds
  int columns;
  int stored_columns;
};
