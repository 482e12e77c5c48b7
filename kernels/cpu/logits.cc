#include "logits.h"

namespace portakern {
namespace {

PK_INLINE F32 LoadLanes(const float* from, int64_t count) { return LoadFirst(from, count); }

PK_INLINE F32 LoadLanes(const uint8_t* from, int64_t count) {
  uint8_t few[kLanes] = {};
  for (int64_t i = 0; count < kLanes && i < count; ++i) few[i] = from[i];
  return BitCast<F32>(LoadBytes(count < kLanes ? few : from) != 0);
}

// As an integer, since a float's bits need not survive arithmetic.
PK_INLINE int32_t LaneAt(const float* from) { return Read<int32_t>(from); }
PK_INLINE int32_t LaneAt(const uint8_t* from) { return *from ? -1 : 0; }

template <class Function>
PK_INLINE void WithSums(const Operand& operand, OperandSums sums, Function function) {
  sums.wide ? function(operand.With(sums.wide)) : function(operand.With(sums.narrow));
}

PK_INLINE void AddFirst(float* to, F32 terms, int64_t count) {
  StoreFirst(to, LoadFirst(to, count) + terms, count);
}

PK_INLINE void AddFirst(double* to, F32 terms, int64_t count) {
  for (int64_t i = 0; i < std::min(count, kLanes); ++i) to[i] += terms[i];
}

PK_INLINE int64_t Inside(const Operand& table, int64_t index) {
  return std::clamp<int64_t>(index, 0, table.length - 1);
}

}  // namespace

TileView LogitTile::Elements(const Operand& operand, float* room) const {
  return operand.is_boolean ? ElementsOf<uint8_t>(operand, room) : ElementsOf<float>(operand, room);
}

template <class T>
TileView LogitTile::ElementsOf(const Operand& operand, float* room) const {
  const LogitArray<const T> array = operand.As<T>();
  const auto row_of = [&](int64_t lane) {
    return queries_[lane].RowOf(array) + keys_.begin * array.key_stride;
  };
  const int64_t width = shape().width, keys = keys_.size();
  const T* const first = row_of(0);
  if (IsRow() && array.key_stride) {
    for (int64_t k = 0; k < keys; k += kLanes) Store(room + k, LoadLanes(first + k, keys - k));
    return {room, 0, 1};
  }
  if (!VariesByQuery(operand)) {
    for (int64_t k = 0; k < (array.key_stride ? keys : 1); ++k) {
      Write(room + k * kLanes, Splat(LaneAt(first + k)));
    }
    return {room, array.key_stride * kLanes, 0};
  }
  if (!array.key_stride) {
    for (int64_t lane = 0; lane < width; ++lane) Write(room + lane, LaneAt(row_of(lane)));
    return {room, 0, 1};
  }
  for (int64_t lane = 0; lane < width; lane += kLanes) {
    const T* rows[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) rows[i] = row_of(lane + i);
    for (int64_t k = 0; k < keys; k += kLanes) {
      F32 square[kLanes];
      PK_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = LoadLanes(rows[i] + k, keys - k);
      Transpose(square);
      PK_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (k + i < keys) Store(room + (k + i) * width + lane, square[i]);
      }
    }
  }
  return {room, width, 1};
}

int64_t LogitTile::FirstDiagonal(const Operand& rows, const Operand& columns) const {
  const int64_t column = queries_->RowOf(columns.As<int32_t>())[keys_.begin * columns.key_stride];
  return column - *queries_->RowOf(rows.As<int32_t>());
}

template <class Visit>
PK_INLINE void LogitTile::ForEachInStrip(const Operand& table, const Operand& rows,
                                         const Operand& columns, Visit visit) const {
  Query q = *queries_;
  const int64_t end_head = q.head / group_ * group_ + group_, size = WindowOf(0) + shape().width;
  int64_t index = FirstDiagonal(rows, columns) + keys_.size() - 1;
  for (int64_t place = 0; place < size; ++place) {
    visit(place, q, Inside(table, index));
    if (++q.head == end_head) q.head -= group_, --index;
  }
}

TileView LogitTile::Diagonals(const Operand& table, const Operand& rows, const Operand& columns,
                              float* room) const {
  const LogitArray<const float> array = table.As<float>();
  if (!IsRow()) {
    ForEachInStrip(table, rows, columns, [&](int64_t place, Query q, int64_t index) {
      Write(room + place, LaneAt(q.RowOf(array) + index));
    });
    return {room + WindowOf(0), -group_, 1};
  }
  const float* const entries = queries_->RowOf(array);
  const int64_t first = FirstDiagonal(rows, columns), width = shape().width;
  if (first >= 0 && first + width <= table.length) return {entries + first, 0, 1};
  for (int64_t k = 0; k < width; ++k) Write(room + k, LaneAt(entries + Inside(table, first + k)));
  return {room, 0, 1};
}

TileView LogitTile::Taken(const Operand& table, TileView indices, float* room) const {
  const auto [height, width] = shape();
  for (int64_t lane = 0; lane < width; ++lane) {
    const float* const entries = queries_[IsRow() ? 0 : lane].RowOf(table.As<float>());
    const float* index = indices.data + (indices.lane_step ? lane : lane % kLanes);
    for (int64_t row = 0; row < height; ++row, index += indices.row_step) {
      Write(room + row * width + lane, LaneAt(entries + Inside(table, LaneAt(index))));
    }
  }
  return {room, width, 1};
}

PK_INLINE F32 LogitTile::Terms(TileView terms, int64_t row, int64_t lane) const {
  return LaneNumbers() < static_cast<int32_t>(count_ - lane) ? terms.At(row, lane) : F32{};
}

void LogitTile::AddToElements(const Operand& operand, OperandSums sums, TileView terms) const {
  const int64_t keys = keys_.size();
  WithSums(operand, sums, [&](auto array) {
    const auto row_of = [&](int64_t lane) {
      return queries_[lane].RowOf(array) + keys_.begin * array.key_stride;
    };
    if (array.key_stride && !VariesByQuery(operand)) {
      for (int64_t k = 0; k < keys; ++k) {
        F32 sum = {};
        for (int64_t lane = 0; lane < count_; lane += kLanes) sum += Terms(terms, k, lane);
        row_of(0)[k] += SumLanes(sum);
      }
      return;
    }
    for (int64_t lane = 0; lane < count_; lane += kLanes) {
      const int64_t count = std::min(kLanes, count_ - lane);
      if (!array.key_stride) {
        F32 sum = {};
        for (int64_t k = 0; k < keys; ++k) sum += terms.At(k, lane);
        for (int64_t i = 0; i < count; ++i) *row_of(lane + i) += sum[i];
        continue;
      }
      decltype(array.data) rows[kLanes];
      for (int64_t i = 0; i < kLanes; ++i) rows[i] = row_of(lane + i);
      for (int64_t k = 0; k < keys; k += kLanes) {
        F32 square[kLanes];
        PK_UNROLL for (int i = 0; i < kLanes; ++i) {
          square[i] = terms.At(std::min(k + i, keys - 1), lane);
        }
        Transpose(square);
        PK_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (i < count) AddFirst(rows[i] + k, square[i], keys - k);
        }
      }
    }
  });
}

void LogitTile::AddToDiagonals(const Operand& table, const Operand& rows, const Operand& columns,
                               OperandSums sums, TileView terms, float* room) const {
  std::fill_n(room, WindowOf(0) + shape().width, 0.0F);
  // Rows a vector apart go together, since a load that straddles two recent stores must wait.
  for (int64_t phase = 0; phase < kLanes; ++phase) {
    for (int64_t row = phase; row < keys_.size(); row += kLanes) {
      float* const window = room + WindowOf(row);
      for (int64_t lane = 0; lane < count_; lane += kLanes) {
        Store(window + lane, Load(window + lane) + Terms(terms, row, lane));
      }
    }
  }
  WithSums(table, sums, [&](auto array) {
    ForEachInStrip(table, rows, columns, [&](int64_t place, Query q, int64_t index) {
      q.RowOf(array)[index] += room[place];
    });
  });
}

void LogitTile::AddToTaken(const Operand& table, OperandSums sums, TileView indices,
                           TileView terms) const {
  WithSums(table, sums, [&](auto array) {
    for (int64_t row = 0; row < keys_.size(); ++row) {
      for (int64_t lane = 0; lane < count_; lane += kLanes) {
        const I32 index = indices.At<I32>(row, lane);
        const F32 term = terms.At(row, lane);
        for (int64_t i = 0; i < std::min(kLanes, count_ - lane); ++i) {
          queries_[lane + i].RowOf(array)[Inside(table, index[i])] += term[i];
        }
      }
    }
  });
}

}  // namespace portakern
