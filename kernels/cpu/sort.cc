#include "sort.h"

#include <array>
#include <numeric>

#include "buffers.h"

namespace portakern {
namespace {

// Up to this size, comparing every pair costs less than a radix sort's tables do.
constexpr int64_t kMostRanked = 24 * kLanes;
constexpr int kDigitBits = 8, kDigits = 32 / kDigitBits, kBuckets = 1 << kDigitBits;
constexpr double kCyclesPerKey = 16;

// A key's place is the count of lesser keys, and of equal ones before it. True is -1.
void RankSort(const int32_t* keys, int64_t size, int32_t* order) {
  I32 lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  ForEachPiece({0, size}, kLanes, [&](Range piece) {
    const auto* words = reinterpret_cast<const float*>(keys + piece.begin);
    const I32 own = BitCast<I32>(LoadFirst(words, piece.size()));
    I32 places = Splat(static_cast<int32_t>(piece.begin));
    for (int64_t j = 0; j < piece.begin; ++j) places += keys[j] > own;
    for (int32_t j = 0; j < piece.size(); ++j) {
      const int32_t other = keys[piece.begin + j];
      places -= (other < own) | ((other == own) & (j < lanes));
    }
    for (int64_t j = piece.end; j < size; ++j) places -= keys[j] < own;
    for (int64_t i = 0; i < piece.size(); ++i) {
      order[places[i]] = static_cast<int32_t>(piece.begin + i);
    }
  });
}

struct Entry {
  uint32_t key;
  int32_t index;
};

// Moves the entries that read(i) gives to write(place, entry), in the order of one digit.
template <class Read, class Write>
void Distribute(int64_t size, int shift, Read read, Write write) {
  const auto digit = [shift](Entry entry) { return entry.key >> shift & (kBuckets - 1); };
  std::array<uint32_t, kBuckets> places = {};
  for (int64_t i = 0; i < size; ++i) ++places[digit(read(i))];
  std::exclusive_scan(places.begin(), places.end(), places.begin(), 0U);
  for (int64_t i = 0; i < size; ++i) {
    const Entry entry = read(i);
    write(places[digit(entry)]++, entry);
  }
}

// Least significant digit first. It skips the bits in which no keys differ, so that small integers
// take one pass, and bfloat16 two.
void RadixSort(const int32_t* keys, int64_t size, int32_t* order) {
  uint32_t varying = 0;
  for (int64_t i = 0; i < size; ++i) varying |= static_cast<uint32_t>(keys[i] ^ keys[0]);
  int shifts[kDigits] = {}, passes = 0;
  for (int shift = 0; shift < 32; ++shift) {
    if (!(varying >> shift & 1U)) continue;
    shifts[passes++] = shift;
    shift += kDigitBits - 1;
  }

  const auto given = [keys](int64_t i) {
    return Entry{static_cast<uint32_t>(keys[i]) ^ 0x80000000U, static_cast<int32_t>(i)};
  };
  const auto finish = [order](uint32_t place, Entry entry) { order[place] = entry.index; };
  if (passes <= 1) return Distribute(size, shifts[0], given, finish);

  thread_local Scratch<Entry> scratch;
  Entry *to = scratch.Reserve(2 * size), *from = to + size;
  const auto read = [&from](int64_t i) { return from[i]; };
  const auto write = [&to](uint32_t place, Entry entry) { to[place] = entry; };
  Distribute(size, shifts[0], given, write);
  for (int pass = 1; pass < passes - 1; ++pass) {
    std::swap(from, to);
    Distribute(size, shifts[pass], read, write);
  }
  std::swap(from, to);
  Distribute(size, shifts[passes - 1], read, finish);
}

}  // namespace

void Argsort(const Workers& workers, const int32_t* keys, int64_t rows, int64_t size,
             int32_t* order) {
  if (size == 0) return;
  const int64_t threads = workers.ThreadsFor(double(rows) * double(size) * kCyclesPerKey);
  const int64_t rows_per_task = CeilDiv(4096, size);
  workers.Run(threads, CeilDiv(rows, rows_per_task), [&](int64_t task) {
    const Range own = Range{0, rows}.Piece(task, rows_per_task);
    for (int64_t row = own.begin; row < own.end; ++row) {
      (size <= kMostRanked ? RankSort : RadixSort)(keys + row * size, size, order + row * size);
    }
  });
}

}  // namespace portakern
