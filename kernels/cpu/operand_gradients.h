// Sums the gradients of a bias, and of a score_mod's operands, over a backward pass's tasks.
//
// Tasks that would add to the same element each get a copy, and the copies are added up in order at
// the end. So no result depends on which thread ran which task.
#pragma once

#include "attention.h"

namespace portakern {

// The tasks are a grid of groups of the batch, groups of the key heads, and parts of the queries.
struct TaskGrid {
  int64_t batches = 1, heads = 1, parts = 1;

  int64_t size() const { return batches * heads * parts; }
  // A task's place along each of the three.
  TaskGrid PlaceOf(int64_t task) const {
    return {task / parts / heads, task / parts % heads, task % parts};
  }
};

class OperandGradients {
 public:
  // `results` has an entry for each operand, which is null if it needs no gradient.
  OperandGradients(const Attention& call, const std::vector<float*>& results, int64_t threads);

  // Enough tasks for the threads, as far as the copies stay small.
  const TaskGrid& grid() const { return grid_; }
  std::vector<OperandSums> SumsFor(int64_t task) const;
  void Finish() const;

 private:
  TaskGrid CopiesOf(const Operand& operand) const;

  const Attention& call_;
  const std::vector<float*>& results_;
  TaskGrid grid_;
  std::vector<OperandSums> sums_;
  std::vector<std::vector<float>> narrow_;
  std::vector<std::vector<double>> wide_;
};

}  // namespace portakern
