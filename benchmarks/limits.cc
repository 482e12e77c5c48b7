// Prints the float32, int8 and bfloat16 operations and the bytes read a second, on argv[1] threads.

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#include "../kernels/cpu/byte_dot.h"
#include "../kernels/cpu/pairs.h"

using namespace portakern;

namespace {

constexpr int64_t kSteps = 10'000'000, kBytes = int64_t{512} << 20;
volatile float sink;

// Work(thread) returns how much it did. A limit is the best that was ever seen.
template <class Work>
double BestRate(int threads, Work work) {
  double best = 0;
  for (int round = 0; round < 9; ++round) {
    std::vector<double> done(threads);
    std::vector<std::thread> crew;
    const auto start = std::chrono::steady_clock::now();
    for (int t = 0; t < threads; ++t) crew.emplace_back([&, t] { done[t] = work(t); });
    for (std::thread& thread : crew) thread.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, done[0] * threads / seconds.count());
  }
  return best;
}

// Processors differ in how many streams they read fastest.
template <int kStreams>
double ReadAll(const float* data, int64_t count) {
  F32 sums[kStreams] = {};
  const int64_t length = count / kStreams / 1024 * 1024 - 272;
  for (int64_t i = 0; i < length; i += kLanes) {
    PK_UNROLL for (int s = 0; s < kStreams; ++s) {
      Prefetch(data + s * length + i, 4096 / kStreams);
      sums[s] += Load(data + s * length + i);
    }
  }
  for (const F32& sum : sums) sink = SumLanes(sum);
  return 4.0 * kStreams * double(length);
}

double MultiplyFloats(int) {
  constexpr int kChains = 12;
  F32 sums[kChains];
  for (F32& sum : sums) sum = Splat(sink);
  const F32 factor = Splat(0.5F + sink), term = Splat(1.0F + sink);
  for (int64_t i = 0; i < kSteps; ++i) {
    PK_UNROLL for (int c = 0; c < kChains; ++c) sums[c] = sums[c] * factor + term;
  }
  for (const F32& sum : sums) sink = 0 * SumLanes(sum);
  return 2.0 * kSteps * kChains * kLanes;
}

double MultiplyPairs(int) {
  constexpr int kChains = 24;
  F32 sums[kChains];
  PK_UNROLL for (F32& sum : sums) sum = Splat(sink);
  const float word = sink;
  const F32 words = Splat(sink);
  for (int64_t i = 0; i < kSteps; ++i) {
    PK_UNROLL for (int c = 0; c < kChains; ++c) Pairs::AddProduct(sums[c], &word, words);
  }
  PK_UNROLL for (const F32& sum : sums) sink = 0 * SumLanes(sum);
  return 4.0 * kSteps * kChains * kLanes;
}

double MultiplyBytes(int) {
  constexpr int kChains = ByteDot<4>::kAccumulators;
  static volatile I32 inputs;  // or a product would be made only once
  ByteDot<4> dots[kChains];
  U32 codes[kChains];
  PK_UNROLL for (int c = 0; c < kChains; ++c) {
    dots[c].Start(I32{});
    codes[c] = U32{} + static_cast<uint32_t>(sink);
  }
  for (int64_t i = 0; i < kSteps; ++i) {
    const I32 x = inputs;
    PK_UNROLL for (int c = 0; c < kChains; ++c) dots[c].Add(codes[c], x);
  }
  PK_UNROLL for (ByteDot<4>& dot : dots) {
    dot.EndBlock();
    sink = 0 * static_cast<float>(SumLanes(dot.Sum()));
  }
  return 8.0 * kSteps * kChains * kLanes;
}

}  // namespace

int main(int, char** arguments) {
  const int threads = std::stoi(arguments[1]);
  std::printf("%g %g ", BestRate(threads, MultiplyFloats), BestRate(threads, MultiplyBytes));
  std::printf("%g ", HasPairDot() ? BestRate(threads, MultiplyPairs) : 0);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
#if defined(MADV_HUGEPAGE)
  madvise(memory, kBytes, MADV_HUGEPAGE);
#endif
  float* data = static_cast<float*>(memory);
  std::fill_n(data, kBytes / 4, 1.0F);
  const int64_t share = kBytes / 4 / threads;
  double best = 0;
  for (const auto read : {ReadAll<1>, ReadAll<2>, ReadAll<4>, ReadAll<8>}) {
    best = std::max(best, BestRate(threads, [&](int t) { return read(data + t * share, share); }));
  }
  std::printf("%g\n", best);
}
