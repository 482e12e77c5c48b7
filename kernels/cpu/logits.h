// Arrays that broadcast to attention's logits, and how a tile of the logits reads them.
#pragma once

#include "buffers.h"
#include "program.h"

namespace portakern {

// A [batch, heads, queries, keys] array. A broadcast axis has stride 0.
template <class T>
struct LogitArray {
  T* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;

  template <class Other>
  LogitArray<Other> With(Other* other) const {
    return {other, batch_stride, head_stride, query_stride, key_stride};
  }
};

// One query of one head.
struct Query {
  int64_t batch, index, head;

  template <class T>
  T* RowOf(const LogitArray<T>& array) const {
    return array.data + batch * array.batch_stride + head * array.head_stride +
           index * array.query_stride;
  }
};

// Its elements are booleans of one byte, or else lanes. A table has `length` lanes for each head.
struct Operand : LogitArray<const void> {
  bool is_boolean = false;
  int64_t length = 1, size = 0;

  template <class T>
  LogitArray<const T> As() const {
    return With(static_cast<const T*>(data));
  }
};

// Where an operand's gradient is summed: in doubles, if it has very many terms.
struct OperandSums {
  float* narrow = nullptr;
  double* wide = nullptr;
};

// Some logits of one key head. Either the queries fill the lanes and each key has a row, or there
// is one query and the keys fill the lanes. What lies in spare lanes means nothing.
class LogitTile {
 public:
  // The queries follow one another, by index and then by head, and the last fills the spare lanes.
  static LogitTile OfPanel(const Query* queries, int64_t count, int64_t group, Range keys) {
    return {queries, count, group, keys};
  }
  static LogitTile OfRow(const Query* query, Range keys) { return {query, 1, 0, keys}; }

  TileShape shape() const {
    return IsRow() ? TileShape{1, RoundUp(keys_.size(), kLanes)}
                   : TileShape{keys_.size(), RoundUp(count_, kLanes)};
  }
  // How many lanes `room` must have, in all that follows.
  int64_t Room() const { return shape().height * std::max(shape().width, group_) + shape().width; }

  TileView Elements(const Operand& operand, float* room) const;
  // table[column - row], clamped. Both of those count up by one.
  TileView Diagonals(const Operand& table, const Operand& rows, const Operand& columns,
                     float* room) const;
  TileView Taken(const Operand& table, TileView indices, float* room) const;

  // The gradients of those three, for a panel.
  void AddToElements(const Operand& operand, OperandSums sums, TileView terms) const;
  void AddToDiagonals(const Operand& table, const Operand& rows, const Operand& columns,
                      OperandSums sums, TileView terms, float* room) const;
  void AddToTaken(const Operand& table, OperandSums sums, TileView indices, TileView terms) const;

 private:
  LogitTile(const Query* queries, int64_t count, int64_t group, Range keys)
      : queries_(queries), count_(count), group_(group), keys_(keys) {}

  bool IsRow() const { return group_ == 0; }
  bool VariesByQuery(const Operand& operand) const {
    return !IsRow() && (operand.query_stride || (operand.head_stride && group_ > 1));
  }
  // Zeros in the spare lanes.
  F32 Terms(TileView terms, int64_t row, int64_t lane) const;

  template <class T>
  TileView ElementsOf(const Operand& operand, float* room) const;

  // One key on, a panel's lanes read what the lanes a query back did. So its diagonals are windows
  // on one strip. This calls visit(place in the strip, query, index in the query's table).
  template <class Visit>
  void ForEachInStrip(const Operand& table, const Operand& rows, const Operand& columns,
                      Visit visit) const;
  int64_t WindowOf(int64_t row) const { return (keys_.size() - 1 - row) * group_; }
  int64_t FirstDiagonal(const Operand& rows, const Operand& columns) const;

  const Query* queries_;
  int64_t count_, group_;
  Range keys_;
};

}  // namespace portakern
