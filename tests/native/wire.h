// How an FFI call travels between relay.cc and server.cc.
//
// A request is the handler's name, the operands, the results' types, and the attributes. The reply
// is an error message, which is empty on success, and then the results' bytes.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "xla/ffi/api/c_api.h"

struct Wire {
  FILE *in, *out;

  void Send(int64_t number) const { std::fwrite(&number, sizeof number, 1, out); }
  void Send(const void* data, int64_t size) const {
    Send(size);
    if (size > 0) std::fwrite(data, 1, size, out);
  }

  // Both end the process if the other side has gone.
  int64_t Number() const {
    int64_t number = 0;
    if (std::fread(&number, sizeof number, 1, in) != 1) std::_Exit(1);
    return number;
  }
  std::string Bytes() const {
    std::string bytes(Number(), '\0');
    if (std::fread(bytes.data(), 1, bytes.size(), in) != bytes.size()) std::_Exit(1);
    return bytes;
  }
};

inline int64_t WidthOf(XLA_FFI_DataType type) {
  switch (type) {
    case XLA_FFI_DataType_PRED:
    case XLA_FFI_DataType_S8:
    case XLA_FFI_DataType_U8:
      return 1;
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16:
      return 2;
    case XLA_FFI_DataType_S64:
    case XLA_FFI_DataType_U64:
    case XLA_FFI_DataType_F64:
      return 8;
    default:
      return 4;
  }
}

inline int64_t SizeOf(const XLA_FFI_Buffer& buffer) {
  int64_t size = WidthOf(buffer.dtype);
  for (int64_t i = 0; i < buffer.rank; ++i) size *= buffer.dims[i];
  return size;
}
