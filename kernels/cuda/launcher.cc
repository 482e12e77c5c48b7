// One XLA FFI handler, which launches any compiled kernel on XLA's stream.
//
// A kernel takes one struct of pointers. The handler builds with a host compiler alone, and opens
// the driver when it is first called. It never waits for the device.
#include <dlfcn.h>

#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// The part of cuda.h that is needed. Each function returns 0 for success.
struct Driver {
  int (*error_name)(int status, const char** name) = nullptr;
  int (*load_library)(void** library, const void* code, void* jit_options, void** jit_values,
                      unsigned jit_count, void* options, void** values, unsigned count) = nullptr;
  int (*get_kernel)(void** kernel, void* library, const char* name) = nullptr;
  int (*launch)(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream,
                void** parameters, void** extra) = nullptr;
  std::string problem;

  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (library == nullptr) {
      problem = dlerror();
      return;
    }
    const auto find = [&](auto& function, const char* name) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name));
      if (function == nullptr) problem = std::string("it has no ") + name + "; CUDA 12 is needed";
    };
    find(error_name, "cuGetErrorName");
    find(load_library, "cuLibraryLoadData");
    find(get_kernel, "cuLibraryGetKernel");
    find(launch, "cuLaunchKernel");
  }

  ffi::Error check(int status, const char* action, std::string_view kernel) const {
    if (status == 0) return ffi::Error::Success();
    const char* name = nullptr;
    error_name(status, &name);
    return ffi::Error::Internal(std::string("portakern could not ") + action + " its CUDA kernel " +
                                std::string(kernel) + ": " + (name ? name : "error") + " (" +
                                std::to_string(status) + ")");
  }
};

// A library belongs to no context, so one load serves every GPU. A failure is not remembered.
ffi::Error find_kernel(const Driver& driver, int64_t digest, std::string_view binary,
                       std::string_view name, void** kernel) {
  struct Loaded {
    std::string binary;  // the driver may read it later, and PTX must end in a zero
    void* library = nullptr;
    void* kernel = nullptr;
  };
  static std::mutex mutex;
  static auto& loaded = *new std::unordered_map<int64_t, Loaded>;  // launches may outlast exit()
  const std::scoped_lock lock(mutex);
  Loaded& entry = loaded[digest];
  if (entry.library == nullptr) {
    entry.binary = binary;
    void* library = nullptr;
    const int status = driver.load_library(&library, entry.binary.c_str(), nullptr, nullptr, 0,
                                           nullptr, nullptr, 0);
    if (status != 0) return driver.check(status, "load", name);
    entry.library = library;
  }
  if (entry.kernel == nullptr) {
    const int status = driver.get_kernel(kernel, entry.library, std::string(name).c_str());
    if (status != 0) return driver.check(status, "find", name);
    entry.kernel = *kernel;
  }
  *kernel = entry.kernel;
  return ffi::Error::Success();
}

// Each of `fields` numbers a buffer, counting the operands and then the results, or is -1 for null.
ffi::Error launch(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view binary, std::string_view name, int64_t digest,
                  ffi::Span<const int32_t> fields, ffi::Span<const uint32_t> grid,
                  uint32_t threads) {
  static const Driver& driver = *new Driver;
  if (!driver.problem.empty()) {
    return ffi::Error::Internal("portakern could not use NVIDIA's driver: " + driver.problem);
  }
  if (grid.size() != 3) return ffi::Error::InvalidArgument("the grid must have three sides");

  std::vector<void*> pointers;
  pointers.reserve(fields.size());
  for (const int32_t field : fields) {
    const auto index = static_cast<size_t>(field);
    if (field < 0) {
      pointers.push_back(nullptr);
    } else if (index < operands.size()) {
      auto buffer = operands.get<ffi::AnyBuffer>(index);
      if (buffer.has_error()) return buffer.error();
      pointers.push_back(buffer->untyped_data());
    } else {
      auto buffer = results.get<ffi::AnyBuffer>(index - operands.size());
      if (buffer.has_error()) return buffer.error();
      pointers.push_back((*buffer)->untyped_data());
    }
  }

  void* kernel = nullptr;
  if (ffi::Error error = find_kernel(driver, digest, binary, name, &kernel); error.failure()) {
    return error;
  }
  void* parameter = static_cast<void*>(pointers.data());
  // The stream says which GPU it is for.
  const int status = driver.launch(kernel, grid[0], grid[1], grid[2], threads, 1, 1, 0, stream,
                                   &parameter, nullptr);
  return driver.check(status, "launch", name);
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" const char* portakern_jaxlib_version() { return PORTAKERN_JAXLIB_VERSION; }

// The trait lets XLA record the launch in a CUDA graph.
XLA_FFI_DEFINE_HANDLER_SYMBOL(portakern_launch, launch,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("binary")
                                  .Attr<std::string_view>("name")
                                  .Attr<int64_t>("digest")
                                  .Attr<ffi::Span<const int32_t>>("fields")
                                  .Attr<ffi::Span<const uint32_t>>("grid")
                                  .Attr<uint32_t>("threads"),
                              {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop
