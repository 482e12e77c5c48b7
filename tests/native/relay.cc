// FFI handlers that pass each call on to server.cc, which may be emulated or under a sanitizer.

#include <array>
#include <mutex>
#include <utility>
#include <vector>

#include "wire.h"

namespace {

Wire wire;
std::mutex turn;
std::vector<std::string> names;

void SendBuffers(int64_t count, void** buffers, bool with_data) {
  wire.Send(count);
  for (int64_t i = 0; i < count; ++i) {
    const auto& buffer = *static_cast<XLA_FFI_Buffer*>(buffers[i]);
    wire.Send(buffer.dtype);
    wire.Send(buffer.dims, buffer.rank * 8);
    wire.Send(buffer.data, with_data ? SizeOf(buffer) : 0);
  }
}

void SendAttribute(XLA_FFI_AttrType type, void* value) {
  wire.Send(type);
  if (type == XLA_FFI_AttrType_SCALAR) {
    const auto& scalar = *static_cast<XLA_FFI_Scalar*>(value);
    wire.Send(scalar.dtype);
    wire.Send(scalar.value, WidthOf(scalar.dtype));
  } else if (type == XLA_FFI_AttrType_ARRAY) {
    const auto& array = *static_cast<XLA_FFI_Array*>(value);
    wire.Send(array.dtype);
    wire.Send(array.data, int64_t(array.size) * WidthOf(array.dtype));
  } else {
    const auto& text = *static_cast<XLA_FFI_ByteSpan*>(value);
    wire.Send(XLA_FFI_DataType_U8);
    wire.Send(text.ptr, int64_t(text.len));
  }
}

template <int kIndex>
XLA_FFI_Error* Relay(XLA_FFI_CallFrame* frame) {
  if (auto* query = frame->extension_start; query && query->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(query)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                            XLA_FFI_API_MINOR};
    metadata.traits = 0;
    metadata.state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
    return nullptr;
  }
  const std::scoped_lock lock(turn);
  wire.Send(names[kIndex].data(), int64_t(names[kIndex].size()));
  SendBuffers(frame->args.size, frame->args.args, true);
  SendBuffers(frame->rets.size, frame->rets.rets, false);
  wire.Send(frame->attrs.size);
  for (int64_t i = 0; i < frame->attrs.size; ++i) {
    wire.Send(frame->attrs.names[i]->ptr, int64_t(frame->attrs.names[i]->len));
    SendAttribute(frame->attrs.types[i], frame->attrs.attrs[i]);
  }
  std::fflush(wire.out);

  const std::string error = wire.Bytes();
  for (int64_t i = 0; i < frame->rets.size; ++i) {
    const std::string bytes = wire.Bytes();
    void* data = static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i])->data;
    bytes.copy(static_cast<char*>(data), bytes.size());
  }
  if (error.empty()) return nullptr;
  XLA_FFI_Error_Create_Args failure{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, error.c_str(),
                                    XLA_FFI_Error_Code_INVALID_ARGUMENT};
  return frame->api->XLA_FFI_Error_Create(&failure);
}

template <int... kIndex>
XLA_FFI_Handler* Pick(size_t index, std::integer_sequence<int, kIndex...>) {
  return std::array{Relay<kIndex>...}.at(index);
}

}  // namespace

extern "C" void relay_connect(int from_server, int to_server) {
  wire = {fdopen(from_server, "rb"), fdopen(to_server, "wb")};
}

extern "C" XLA_FFI_Handler* relay_handler(const char* name) {
  names.emplace_back(name);
  return Pick(names.size() - 1, std::make_integer_sequence<int, 64>{});
}
