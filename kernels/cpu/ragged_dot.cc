#include "ragged_dot.h"

#include <numeric>

namespace portakern {
namespace {

// Reading or writing a whole weight costs about as much as multiplying it by this many rows.
constexpr int64_t kOverheadRows = 8;

// Calls task(workers, group). A large group has all the threads; the others are one task each.
template <class Task>
void ForEachGroup(const Workers& workers, const std::vector<Range>& groups, bool even_if_empty,
                  int64_t weight_size, const Task& task) {
  std::vector<int64_t> order;
  int64_t total = 0;
  for (size_t e = 0; e < groups.size(); ++e) {
    if (groups[e].empty() && !even_if_empty) continue;
    order.push_back(static_cast<int64_t>(e));
    total += groups[e].size() + kOverheadRows;
  }
  std::sort(order.begin(), order.end(),
            [&](int64_t a, int64_t b) { return groups[a].size() > groups[b].size(); });
  const int64_t threads = workers.ThreadsFor(double(total) * double(weight_size) / 16);
  auto next = order.begin();
  for (; next != order.end() && (groups[*next].size() + kOverheadRows) * threads * 4 > total;
       ++next) {
    task(workers, *next);
  }
  workers.Run(threads, order.end() - next, [&](int64_t i) { task(Workers::Alone(), next[i]); });
}

}  // namespace

std::vector<Range> GroupRanges(const int32_t* sizes, int64_t count, int64_t rows) {
  std::vector<Range> groups;
  for (int64_t e = 0, begin = 0; e < count; begin = groups[e++].end) {
    groups.push_back({begin, std::clamp<int64_t>(begin + sizes[e], begin, rows)});
  }
  return groups;
}

void RaggedDot(const Workers& workers, Matrix x, int64_t rows, const std::vector<Range>& groups,
               const Weight& weights, bool as_int8, Matrix out) {
  ForEachGroup(workers, groups, false, weights.rows * weights.columns,
               [&](const Workers& own, int64_t e) {
                 const int64_t first = groups[e].begin;
                 Matmul(own, x.FromRow(first), groups[e].size(), weights.Expert(e), as_int8,
                        out.FromRow(first));
               });
  const int64_t end = groups.empty() ? 0 : groups.back().end;
  const int64_t bytes = (rows - end) * out.stride * out.floats.ElementBytes();
  std::fill_n(static_cast<char*>(out.FromRow(end).floats.data), bytes, 0);
}

void RaggedWeightGradient(const Workers& workers, Matrix x, Matrix d_out,
                          const std::vector<Range>& groups, Rounding rounding, Floats out) {
  const int64_t depth = x.stride, columns = d_out.stride;
  ForEachGroup(workers, groups, true, depth * columns, [&](const Workers& own, int64_t e) {
    const Weight right =
        Weight::Of(d_out.FromRow(groups[e].begin), groups[e].size(), columns, rounding);
    Matmul(own, x.FromRow(groups[e].begin).Transposed(), depth, right, false,
           {out.From(e * depth * columns), columns});
  });
}

}  // namespace portakern
