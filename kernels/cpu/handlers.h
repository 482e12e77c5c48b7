// What XLA's FFI handlers share. They check every shape, since an exported module may be edited
// or may come from another version.
#pragma once

#include <initializer_list>
#include <stdexcept>

#include "buffers.h"
#include "pages.h"
#include "parallel.h"
#include "xla/ffi/api/ffi.h"

// Unlike XLA_FFI_DEFINE_HANDLER_SYMBOL, this exports the symbol from a library that hides the rest.
#define PK_HANDLER(name, function, binding)                                                 \
  extern "C" [[gnu::visibility("default")]] XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { \
    static const auto* handler = (binding).To(function).release();                          \
    PreferHugePages(frame->rets);                                                           \
    return handler->Call(frame);                                                            \
  }

namespace portakern {

namespace ffi = xla::ffi;
using Result = ffi::Result<ffi::AnyBuffer>;

inline void PreferHugePages(const XLA_FFI_Rets& results) {
  for (int64_t i = 0; i < results.size; ++i) {
    const ffi::AnyBuffer buffer(static_cast<const XLA_FFI_Buffer*>(results.rets[i]));
    PreferHugePages(buffer.untyped_data(), buffer.size_bytes());
  }
}

inline void Require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

inline bool HasShape(const ffi::AnyBuffer& buffer, std::initializer_list<int64_t> shape) {
  const auto dimensions = buffer.dimensions();
  return std::equal(dimensions.begin(), dimensions.end(), shape.begin(), shape.end());
}

template <class T>
T* Typed(const ffi::AnyBuffer& buffer, ffi::DataType type, std::initializer_list<int64_t> shape) {
  Require(buffer.element_type() == type && HasShape(buffer, shape), "a buffer has the wrong type");
  return static_cast<T*>(buffer.untyped_data());
}

inline Floats FloatsOf(const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  Require(type == ffi::F32 || type == ffi::BF16 || type == ffi::F16, "expected a buffer of floats");
  return {buffer.untyped_data(), type == ffi::F32    ? FloatType::kFloat32
                                 : type == ffi::BF16 ? FloatType::kBFloat16
                                                     : FloatType::kFloat16};
}

template <class T>
T AttributeOf(const ffi::Dictionary& attributes, std::string_view name) {
  const auto value = attributes.get<T>(name);
  Require(value.has_value(), "an attribute is missing");
  return *value;
}

inline ffi::AnyBuffer OperandOf(const ffi::RemainingArgs& operands, size_t index) {
  const auto buffer = operands.get<ffi::AnyBuffer>(index);
  Require(buffer.has_value(), "an operand is missing");
  return *buffer;
}

// Runs kernel(workers), and turns what it throws into an error that Python can raise.
template <class Kernel>
ffi::Error RunKernel(ffi::ThreadPool& pool, Kernel kernel) {
  const ScratchBytes::Scope scope;
  try {
    kernel(Workers(pool.num_threads(),
                   [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("portakern: ") + error.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "portakern: out of memory for a kernel's scratch"};
  }
}

// Every handler takes the pool, any operands and any attributes; its results follow.
inline auto Binding() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().Attrs(); }

}  // namespace portakern
