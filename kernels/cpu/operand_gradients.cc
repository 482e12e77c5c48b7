#include "operand_gradients.h"

#include "long_sums.h"

namespace portakern {
namespace {

TaskGrid GridFor(const Attention& call, const std::vector<float*>& results, int64_t threads) {
  int64_t across_batch = 0, across_heads = 0;  // the elements that they would share
  for (size_t i = 0; i < results.size(); ++i) {
    const Operand& operand = call.mods.operands[i];
    if (results[i] && !operand.batch_stride) across_batch += operand.size;
    if (results[i] && !operand.head_stride) across_heads += operand.size;
  }
  const int64_t wanted = threads == 1 ? 1 : 16 * threads;
  const int64_t room = call.batch * call.queries * call.heads * call.key_size / 4 + (1 << 16);
  const auto groups = [&](int64_t count, int64_t enough, int64_t shared) {
    return std::max<int64_t>(std::min({count, enough, shared ? room / shared : count}), 1);
  };
  TaskGrid grid;
  grid.batches = groups(call.batch, wanted, across_batch);
  grid.heads = groups(call.key_heads, CeilDiv(wanted, grid.batches),
                      across_heads * (across_batch ? grid.batches : 1));
  // When whole heads do not share out evenly, each is cut into parts with their own sums.
  const int64_t tasks = grid.size();
  if (tasks % threads != 0 && tasks < 4 * threads) {
    grid.parts = std::min(threads, CeilDiv(4 * threads, tasks));
  }
  return grid;
}

}  // namespace

OperandGradients::OperandGradients(const Attention& call, const std::vector<float*>& results,
                                   int64_t threads)
    : call_(call), results_(results), grid_(GridFor(call, results, threads)) {
  const double logits = double(call.batch * call.heads) * double(call.queries) * double(call.keys);
  for (size_t i = 0; i < results.size(); ++i) {
    OperandSums& sums = sums_.emplace_back();
    if (!results[i]) continue;
    const int64_t size = call.mods.operands[i].size,
                  copies = CopiesOf(call.mods.operands[i]).size();
    std::fill_n(results[i], size, 0.0F);
    if (logits > double(copies * size * kMostAdditions)) {
      sums.wide = wide_.emplace_back(copies * size).data();
    } else {
      sums.narrow = copies == 1 ? results[i] : narrow_.emplace_back(copies * size).data();
    }
  }
}

TaskGrid OperandGradients::CopiesOf(const Operand& operand) const {
  // A part may end among the heads of one query.
  const bool has_own_rows = operand.query_stride && (operand.head_stride || call_.GroupSize() == 1);
  return {operand.batch_stride ? 1 : grid_.batches, operand.head_stride ? 1 : grid_.heads,
          has_own_rows ? 1 : grid_.parts};
}

std::vector<OperandSums> OperandGradients::SumsFor(int64_t task) const {
  std::vector<OperandSums> own = sums_;
  const TaskGrid place = grid_.PlaceOf(task);
  for (size_t i = 0; i < own.size(); ++i) {
    const TaskGrid copies = CopiesOf(call_.mods.operands[i]);
    const int64_t group =
        place.batches % copies.batches * copies.heads + place.heads % copies.heads;
    const int64_t copy = group * copies.parts + place.parts % copies.parts;
    if (own[i].wide) own[i].wide += copy * call_.mods.operands[i].size;
    if (own[i].narrow) own[i].narrow += copy * call_.mods.operands[i].size;
  }
  return own;
}

void OperandGradients::Finish() const {
  for (size_t i = 0; i < sums_.size(); ++i) {
    const int64_t size = call_.mods.operands[i].size,
                  copies = CopiesOf(call_.mods.operands[i]).size();
    const auto add_up = [&](auto* sums) {
      for (int64_t copy = 1; copy < copies; ++copy) {
        for (int64_t j = 0; j < size; ++j) sums[j] += sums[copy * size + j];
      }
      for (int64_t j = 0; j < size; ++j) results_[i][j] = static_cast<float>(sums[j]);
    };
    if (sums_[i].wide) add_up(sums_[i].wide);
    if (sums_[i].narrow && sums_[i].narrow != results_[i]) add_up(sums_[i].narrow);
  }
}

}  // namespace portakern
