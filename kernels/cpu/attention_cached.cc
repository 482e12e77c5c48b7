// Attention over a cache: shares out the blocks of cached_block.h, and merges their softmaxes.
//
// With few queries the time goes in reading the cache, so a task takes all the heads and reads
// memory in order. With many it goes in arithmetic, so a task takes many rows of one head.

#include <cmath>

#include "attention_panel.h"
#include "cached_block.h"

namespace portakern {
namespace {

constexpr int64_t kFewQueries = 24, kMostQueries = 96;  // of one key head
constexpr int64_t kTasksAThread = 4;

// A row of `merged` is laid out as a partial softmax. It is in doubles, since a float32 sum of
// thousands of blocks drifts. Never inlined, so that every caller gets the same fused operations.
[[gnu::noinline]] void Merge(const float* partial, int64_t peak_index, double* merged) {
  const float peak = partial[peak_index], total = partial[peak_index + 1];
  if (total == 0) return;
  const auto merged_peak = static_cast<float>(merged[peak_index]);
  const F32 shift = FinitePeak(Splat(std::max(merged_peak, peak)));
  const double decay = Exp(merged_peak - shift)[0], factor = Exp(peak - shift)[0];
  for (int64_t i = 0; i < peak_index; ++i) merged[i] = merged[i] * decay + partial[i] * factor;
  merged[peak_index] = std::max(merged_peak, peak);
  merged[peak_index + 1] = merged[peak_index + 1] * decay + total * factor;
}

// Merges the partial softmaxes that partials_of(block) gives, and writes the results.
template <class Partials>
void Complete(const CachedAttention& problem, const Work& work, AttentionResults results,
              Partials partials_of) {
  const Attention& call = problem.call;
  const int64_t stride = problem.PartialSize(), peak = problem.PeakIndex();
  thread_local Scratch<double> scratch;
  thread_local Scratch<float> row_scratch;
  const Rows<double> merged{scratch.ReserveZeros(work.size() * stride), stride};
  for (int64_t i = 0; i < work.size(); ++i) {
    const float sink = call.sinks ? call.SinkOf(work.QueryAt(call, i)) : -kInfinity;
    merged[i][peak] = sink;
    merged[i][peak + 1] = sink == -kInfinity ? 0 : 1;
  }
  for (int64_t block = work.Blocks().begin; block < work.Blocks().end; ++block) {
    const Rows<float> partials = partials_of(block);
    for (int64_t i = 0; i < work.size(); ++i) Merge(partials[i], peak, merged[i]);
  }
  float* const row = row_scratch.Reserve(peak);
  for (int64_t i = 0; i < work.size(); ++i) {
    const int64_t index = call.IndexOf(work.QueryAt(call, i));
    const double total = merged[i][peak + 1], share = total == 0 ? 1 : 1 / total;
    for (int64_t j = 0; j < peak; ++j) row[j] = static_cast<float>(merged[i][j] * share);
    results.out.Write(index * call.value_size, call.value_size, row);
    results.residual[index] = static_cast<float>(merged[i][peak] + std::log(total));
  }
}

Work WithItsKeys(const Attention& call, int64_t b, Range heads, Range rows) {
  Work work{b, heads, rows, {}};
  for (int64_t i = 0; i < work.size(); ++i) {
    work.keys = work.keys.Joined(call.KeysOf(work.QueryAt(call, i)));
  }
  return work;
}

// A task that is one block of a longer run of keys leaves its rows from `partial` on.
struct Task {
  Work work;
  int64_t partial = -1;
};

struct Plan {
  int64_t threads = 1, partial_rows = 0;
  std::vector<Task> tasks, merges;
};

Plan PlanOf(const Workers& workers, const CachedAttention& problem) {
  const Attention& call = problem.call;
  // Reading a key takes about as long as this many rows' arithmetic.
  const auto cost = [](const Work& work) {
    return double((work.rows.size() + 4) * work.keys.size());
  };
  std::vector<Work> sequences;
  double total = 0;
  for (int64_t b = 0; b < call.batch; ++b) {
    const Range rows{0, call.RowsOf(b).size() * call.GroupSize()};
    if (rows.empty()) continue;
    total += cost(sequences.emplace_back(WithItsKeys(call, b, {0, call.key_heads}, rows)));
  }
  Plan plan;
  plan.threads =
      workers.ThreadsFor(total * double(call.key_heads * (call.key_size + call.value_size)) / 8);
  for (const Work& whole : sequences) {
    const double share = plan.threads == 1 ? 0 : cost(whole) / total;
    const int64_t wanted =
        std::max<int64_t>(std::ceil(share * double(kTasksAThread * plan.threads)), 1);
    if (whole.rows.size() > kFewQueries) {
      const int64_t even = CeilDiv(whole.rows.size(), CeilDiv(wanted, call.key_heads));
      const int64_t step = std::clamp(RoundUp(even, kGemmRows), kFewQueries, kMostQueries);
      ForEachPiece(whole.heads, 1, [&](Range head) {
        // The last rows take longest, so they go first.
        for (int64_t piece = CeilDiv(whole.rows.size(), step); piece-- > 0;) {
          plan.tasks.push_back(
              {WithItsKeys(call, whole.batch, head, whole.rows.Piece(piece, step))});
        }
      });
      continue;
    }
    const Range blocks = whole.Blocks();
    const int64_t groups = CeilDiv(wanted, 2 * std::max<int64_t>(blocks.size(), 1));
    ForEachPiece(whole.heads, CeilDiv(call.key_heads, groups), [&](Range heads) {
      const Work work{whole.batch, heads, whole.rows, whole.keys};
      if (wanted == 1 || blocks.size() <= 1) return plan.tasks.push_back({work});
      plan.merges.push_back({work, plan.partial_rows});
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        plan.tasks.push_back({work.InBlock(block), plan.partial_rows});
        plan.partial_rows += work.size();
      }
    });
  }
  return plan;
}

}  // namespace

void AttendCached(const Workers& workers, const CachedAttention& problem,
                  AttentionResults results) {
  const Plan plan = PlanOf(workers, problem);
  const int64_t stride = problem.PartialSize(), count = static_cast<int64_t>(plan.tasks.size());
  thread_local Scratch<float> kept_scratch;
  const Rows<float> kept{kept_scratch.Reserve(plan.partial_rows * stride), stride};
  workers.RunNeighbours(plan.threads, count, [&](int64_t index) {
    thread_local BlockAttender attender;
    thread_local Scratch<float> scratch;
    const Work& work = plan.tasks[index].work;
    const Work next = index + 1 < count ? plan.tasks[index + 1].work : Work{};
    attender.Begin(problem, work);
    if (const int64_t first = plan.tasks[index].partial; first >= 0) {
      return attender.Attend(work.keys, next, kept.From(first, 0));
    }
    const Rows<float> partials{scratch.Reserve(work.size() * stride), stride};
    Complete(problem, work, results, [&](int64_t block) {
      const bool is_last = block + 1 == work.Blocks().end;
      attender.Attend(work.InBlock(block).keys, is_last ? next : work.InBlock(block + 1), partials);
      return partials;
    });
  });
  const int64_t threads =
      std::min(plan.threads, workers.ThreadsFor(double(plan.partial_rows * stride)));
  workers.Run(threads, static_cast<int64_t>(plan.merges.size()), [&](int64_t index) {
    const Task& task = plan.merges[index];
    Complete(problem, task.work, results, [&](int64_t block) {
      return kept.From(task.partial + (block - task.work.Blocks().begin) * task.work.size(), 0);
    });
  });
}

void AttendDecode(const Workers& workers, const Attention& call, AttentionResults results) {
  Cache cache;
  cache.type = static_cast<Stored>(call.key.type);
  cache.keys = {call.key.data, nullptr, call.key_size};
  cache.values = {call.value.data, nullptr, call.value_size};
  cache.pages = call.batch;
  cache.page_size = call.keys;
  cache.heads = call.key_heads;
  AttendCached(workers, {call, cache}, results);
}

}  // namespace portakern
