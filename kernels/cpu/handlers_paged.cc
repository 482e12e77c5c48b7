#include "cached_block.h"
#include "handlers_mods.h"

namespace portakern {
namespace {

// The operands of both ops begin with the cache's leaves, the page table, the lengths and the query
// lengths, as portakern/_backends/cpu/paged.py lays them out. An array that is absent is empty.
class PagedReader {
 public:
  explicit PagedReader(const ffi::RemainingArgs& operands) : operands_(operands) {
    const ffi::AnyBuffer keys = Next(), values = Next();
    Require(keys.dimensions().size() == 4 && values.dimensions().size() == 4 &&
                keys.element_count() > 0 && values.element_count() > 0,
            "expected a cache of 4 dimensions");
    cache.pages = keys.dimensions()[0];
    cache.page_size = keys.dimensions()[1];
    cache.heads = keys.dimensions()[2];
    cache.keys = {keys.untyped_data(), nullptr, keys.dimensions()[3]};
    cache.values = {values.untyped_data(), nullptr, values.dimensions()[3]};
    Require(values.element_type() == keys.element_type() &&
                HasShape(values, {cache.pages, cache.page_size, cache.heads, cache.values.size}),
            "the values must be laid out as the keys are");
    if (keys.element_type() == ffi::S8 || keys.element_type() == ffi::U8) {
      cache.type = keys.element_type() == ffi::S8 ? Stored::kInt8 : Stored::kFloat8;
      for (CacheSide* side : {&cache.keys, &cache.values}) {
        side->scales =
            Typed<float>(Next(), ffi::F32, {cache.pages, cache.page_size, cache.heads, 1});
      }
    } else {
      cache.type = static_cast<Stored>(FloatsOf(keys).type);
    }
    const ffi::AnyBuffer table = Next();
    Require(table.dimensions().size() == 2, "expected a page table of 2 dimensions");
    sequences = table.dimensions()[0];
    cache.entries = table.dimensions()[1];
    cache.table = Typed<int32_t>(table, ffi::S32, {sequences, cache.entries});
    lengths = Typed<int32_t>(Next(), ffi::S32, {sequences});
    query_lengths_ = Optional<int32_t>(ffi::S32, sequences);
  }

  ffi::AnyBuffer Next() { return OperandOf(operands_, index_++); }
  size_t count() const { return index_; }

  template <class T>
  const T* Optional(ffi::DataType type, int64_t count) {
    const ffi::AnyBuffer buffer = Next();
    return buffer.element_count() == 0 ? nullptr : Typed<T>(buffer, type, {count});
  }

  PackedBatch BatchOf(int64_t rows) const {
    PackedBatch batch;
    for (int64_t b = 0, start = 0; b < sequences; ++b) {
      const int32_t count = query_lengths_ ? std::max(query_lengths_[b], 0) : 1;
      batch.rows.push_back({start, std::min(start + count, rows)});
      batch.offsets.push_back(std::max(lengths[b], 0) - count);
      start = batch.rows.back().end;
    }
    return batch;
  }

  Cache cache;
  int64_t sequences = 0;
  const int32_t* lengths = nullptr;

 private:
  const ffi::RemainingArgs& operands_;
  const int32_t* query_lengths_ = nullptr;
  size_t index_ = 0;
};

Floats TokensOf(const ffi::AnyBuffer& buffer, int64_t rows, int64_t heads, int64_t size) {
  Require(HasShape(buffer, {rows, heads, size}), "the tokens do not fit the cache");
  return FloatsOf(buffer);
}

ffi::Error PagedAttentionHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                                 ffi::Dictionary attributes, Result out, Result residual) {
  return RunKernel(pool, [&](const Workers& workers) {
    PagedReader reader(operands);
    const Cache& cache = reader.cache;
    const ffi::AnyBuffer query = reader.Next();
    Require(query.dimensions().size() == 3, "expected queries of 3 dimensions");
    const int64_t rows = query.dimensions()[0];
    const PackedBatch batch = reader.BatchOf(rows);
    Attention call;
    call.batch = reader.sequences;
    call.queries = rows;
    call.packed = batch.rows.data();
    call.heads = query.dimensions()[1];
    call.keys = cache.entries * cache.page_size;
    call.key_heads = cache.heads;
    call.key_size = cache.keys.size;
    call.value_size = cache.values.size;
    Require(call.heads % call.key_heads == 0, "the key heads must divide the heads");
    call.query = TokensOf(query, rows, call.heads, call.key_size);
    call.key_lengths = reader.lengths;
    call.offsets = batch.offsets.data();
    call.sinks = reader.Optional<float>(ffi::F32, call.heads);
    const float* traced_scale = reader.Optional<float>(ffi::F32, 1);
    call.scale = traced_scale ? *traced_scale : AttributeOf<float>(attributes, "scale");
    call.soft_cap = AttributeOf<float>(attributes, "soft_cap");
    call.window_left = AttributeOf<int32_t>(attributes, "window_left");
    call.window_right = AttributeOf<int32_t>(attributes, "window_right");
    const AttentionResults results{TokensOf(*out, rows, call.heads, call.value_size),
                                   Typed<float>(*residual, ffi::F32, {rows, call.heads})};
    call.mods =
        ModsFrom(operands, reader.count(), attributes, {call.batch, call.heads, rows, call.keys});
    Scratch<ModRow> mod_rows;
    call.ScanMaskMod(workers, mod_rows);
    AttendCached(workers, {call, cache}, results);

    const int64_t padding = batch.rows.empty() ? 0 : batch.rows.back().end;
    const int64_t bytes = call.value_size * results.out.ElementBytes();
    for (int64_t i = padding * call.heads; i < rows * call.heads; ++i) {
      std::memset(results.out.From(i * call.value_size).data, 0, bytes);
      results.residual[i] = call.SinkOf({0, 0, i % call.heads});
    }
  });
}

ffi::Error WriteCacheHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::Dictionary,
                             ffi::RemainingRets results) {
  return RunKernel(pool, [&](const Workers&) {
    PagedReader reader(operands);
    Cache& cache = reader.cache;
    const auto result = [&](size_t index) {
      const ffi::AnyBuffer old = OperandOf(operands, index);
      auto found = results.get<ffi::AnyBuffer>(index);
      Require(found.has_value() && (*found)->element_type() == old.element_type() &&
                  (*found)->dimensions() == old.dimensions(),
              "the results must have the cache's types");
      void* data = (*found)->untyped_data();
      if (data != old.untyped_data()) std::memcpy(data, old.untyped_data(), old.size_bytes());
      return data;
    };
    cache.keys.data = result(0);
    cache.values.data = result(1);
    if (cache.keys.scales) {
      cache.keys.scales = static_cast<float*>(result(2));
      cache.values.scales = static_cast<float*>(result(3));
    }
    const ffi::AnyBuffer key = reader.Next(), value = reader.Next();
    Require(key.dimensions().size() == 3, "expected keys of 3 dimensions");
    const int64_t rows = key.dimensions()[0];
    WriteCache(cache, reader.BatchOf(rows), TokensOf(key, rows, cache.heads, cache.keys.size),
               TokensOf(value, rows, cache.heads, cache.values.size));
  });
}

}  // namespace

PK_HANDLER(portakern_paged_attention, PagedAttentionHandler,
           Binding().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_write_cache, WriteCacheHandler, Binding().RemainingRets())

}  // namespace portakern
