// Stands in for libcuda.so.1, and lets XLA's CPU backend call the launcher as if it were a GPU's.
//
// Its one "kernel" takes an input, an optional array and a result, and reports in the result what
// it was launched with. A binary that begins with '!' does not load, and the name "absent" is not
// found.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <string_view>

#include "xla/ffi/api/c_api.h"

namespace {

constexpr int kInvalidValue = 1, kInvalidImage = 200, kNotFound = 500, kFirstStream = 100;

std::atomic<int> loads;
XLA_FFI_Handler* launcher;
thread_local const XLA_FFI_Api* real_api;

// Each device has its own.
XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* asked) {
  XLA_FFI_DeviceOrdinal_Get_Args device = {sizeof device, nullptr, asked->ctx, 0};
  XLA_FFI_Error* error = real_api->XLA_FFI_DeviceOrdinal_Get(&device);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  asked->stream = reinterpret_cast<void*>(intptr_t{kFirstStream} + device.device_ordinal);
  return error;
}

}  // namespace

extern "C" {

unsigned traits;

int count_loads() { return loads; }
void relay_to(XLA_FFI_Handler* handler) { launcher = handler; }

XLA_FFI_Error* relay(XLA_FFI_CallFrame* frame) {
  real_api = frame->api;
  XLA_FFI_Api api = *real_api;
  api.XLA_FFI_Stream_Get = get_stream;
  frame->api = &api;
  XLA_FFI_Error* error = launcher(frame);
  frame->api = real_api;
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    traits =
        reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata->traits;
  }
  return error;
}

int cuGetErrorName(int status, const char** name) {
  *name = status == kInvalidImage ? "CUDA_ERROR_INVALID_IMAGE"
          : status == kNotFound   ? "CUDA_ERROR_NOT_FOUND"
                                  : nullptr;
  return *name ? 0 : kInvalidValue;
}

int cuLibraryLoadData(const char** library, const char* code, void*, void**, unsigned, void*,
                      void**, unsigned) {
  ++loads;
  usleep(50'000);  // long enough for other threads to ask for it too
  *library = code;
  return code[0] == '!' ? kInvalidImage : 0;
}

int cuLibraryGetKernel(const char** kernel, const char* library, const char* name) {
  *kernel = library;
  return std::string_view(name) == "absent" ? kNotFound : 0;
}

#ifndef TOO_OLD
int cuLaunchKernel(const char* code, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned,
                   unsigned, unsigned, void* stream, void** parameters, void**) {
  if (threads > 1024) return kInvalidValue;
  auto* const* fields = static_cast<unsigned* const*>(parameters[0]);
  unsigned* result = fields[2];
  const auto stream_number = static_cast<unsigned>(reinterpret_cast<intptr_t>(stream));
  const auto size = static_cast<unsigned>(std::string_view(code).size());
  const unsigned seen[] = {*fields[0], fields[1] ? *fields[1] : 0, x, y, z, threads, stream_number,
                           size};
  std::copy(std::begin(seen), std::end(seen), result);
  return 0;
}
#endif
}
