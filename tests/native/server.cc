// Runs the calls that relay.cc sends on the kernel library argv[1], from argv[2] threads at once.
//
// Each buffer is an allocation of its exact size, so that a sanitizer sees any access beyond it.

#include <dlfcn.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "wire.h"

struct XLA_FFI_Error {
  std::string message;
};

namespace {

constexpr int kPoolThreads = 4;
std::atomic<int64_t> scheduled{0};

// Its threads last, as XLA's do. ThreadSanitizer takes glibc's reuse of an ended one for a race.
class Pool {
 public:
  Pool() {
    for (int i = 0; i < kPoolThreads; ++i) std::thread(&Pool::Work, this).detach();
  }

  void Schedule(XLA_FFI_Task* task, void* data) {
    const std::lock_guard lock(mutex_);
    tasks_.emplace_back(task, data);
    posted_.notify_one();
  }

 private:
  void Work() {
    for (;;) {
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [this] { return !tasks_.empty(); });
      const auto [task, data] = tasks_.front();
      tasks_.pop_front();
      lock.unlock();
      task(data);
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::pair<XLA_FFI_Task*, void*>> tasks_;
};

Pool* const pool = new Pool;  // never destroyed, since its threads never end

XLA_FFI_Api MakeApi() {
  XLA_FFI_Api api{};
  api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
  api.XLA_FFI_Error_Create = [](auto* call) { return new XLA_FFI_Error{call->message}; };
  api.XLA_FFI_ThreadPool_NumThreads = [](auto* call) -> XLA_FFI_Error* {
    *call->num_threads = kPoolThreads;
    return nullptr;
  };
  api.XLA_FFI_ThreadPool_Schedule = [](auto* call) -> XLA_FFI_Error* {
    scheduled.fetch_add(1, std::memory_order_relaxed);
    pool->Schedule(call->task, call->data);
    return nullptr;
  };
  return api;
}

class Arena {
 public:
  // Filled with NaN where `bytes` ends, so that an element that is never written shows.
  void* Hold(const std::string& bytes, size_t size) {
    char* data = blocks_.emplace_back(new char[size]).get();
    std::memset(data, 0xff, size);
    bytes.copy(data, bytes.size());
    return data;
  }
  void* Hold(const std::string& bytes) { return Hold(bytes, bytes.size()); }

  template <class T>
  T* Keep(T value) {
    return new (Hold("", sizeof value)) T(value);
  }

 private:
  std::deque<std::unique_ptr<char[]>> blocks_;
};

std::vector<void*> ReadBuffers(const Wire& wire, Arena& arena) {
  std::vector<void*> buffers(wire.Number());
  for (void*& entry : buffers) {
    auto* buffer = arena.Keep(XLA_FFI_Buffer{});
    buffer->struct_size = XLA_FFI_Buffer_STRUCT_SIZE;
    buffer->dtype = static_cast<XLA_FFI_DataType>(wire.Number());
    const std::string dimensions = wire.Bytes();
    buffer->rank = int64_t(dimensions.size() / 8);
    buffer->dims = static_cast<int64_t*>(arena.Hold(dimensions));
    buffer->data = arena.Hold(wire.Bytes(), SizeOf(*buffer));
    entry = buffer;
  }
  return buffers;
}

struct Attributes {
  std::vector<XLA_FFI_AttrType> types;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> values;

  Attributes(const Wire& wire, Arena& arena) {
    const auto span = [&](const std::string& bytes) {
      return arena.Keep(XLA_FFI_ByteSpan{static_cast<char*>(arena.Hold(bytes)), bytes.size()});
    };
    for (int64_t left = wire.Number(); left > 0; --left) {
      names.push_back(span(wire.Bytes()));
      const auto type = types.emplace_back(static_cast<XLA_FFI_AttrType>(wire.Number()));
      const auto dtype = static_cast<XLA_FFI_DataType>(wire.Number());
      const std::string bytes = wire.Bytes();
      if (type == XLA_FFI_AttrType_SCALAR) {
        values.push_back(arena.Keep(XLA_FFI_Scalar{dtype, arena.Hold(bytes)}));
      } else if (type == XLA_FFI_AttrType_ARRAY) {
        const size_t count = bytes.size() / WidthOf(dtype);
        values.push_back(arena.Keep(XLA_FFI_Array{dtype, count, arena.Hold(bytes)}));
      } else {
        values.push_back(span(bytes));
      }
    }
  }
};

std::string Call(XLA_FFI_Handler* handler, std::vector<void*> operands, std::vector<void*> results,
                 Attributes attributes) {
  static const XLA_FFI_Api api = MakeApi();
  std::vector operand_types(operands.size(), XLA_FFI_ArgType_BUFFER);
  std::vector result_types(results.size(), XLA_FFI_RetType_BUFFER);
  XLA_FFI_CallFrame frame{};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(operands.size()), operand_types.data(),
                operands.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(results.size()), result_types.data(),
                results.data()};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE,        nullptr,
                 int64_t(attributes.types.size()), attributes.types.data(),
                 attributes.names.data(),          attributes.values.data()};
  const std::unique_ptr<XLA_FFI_Error> error(handler(&frame));
  return error ? error->message : "";
}

void Serve(const Wire& wire, void* library, int callers) {
  Arena arena;
  auto* handler = reinterpret_cast<XLA_FFI_Handler*>(dlsym(library, wire.Bytes().c_str()));
  const std::vector<void*> operands = ReadBuffers(wire, arena), results = ReadBuffers(wire, arena);
  const Attributes attributes(wire, arena);
  std::vector<std::thread> others;
  for (int i = 1; i < callers; ++i) {
    std::vector<void*> own;
    for (void* result : results) {
      auto* copy = arena.Keep(*static_cast<XLA_FFI_Buffer*>(result));
      copy->data = arena.Hold("", SizeOf(*copy));
      own.push_back(copy);
    }
    others.emplace_back(Call, handler, operands, own, attributes);
  }
  const std::string error = Call(handler, operands, results, attributes);
  for (std::thread& other : others) other.join();
  wire.Send(error.data(), int64_t(error.size()));
  for (void* result : results) {
    const auto& buffer = *static_cast<XLA_FFI_Buffer*>(result);
    wire.Send(buffer.data, SizeOf(buffer));
  }
  std::fflush(wire.out);
}

}  // namespace

int main(int count, char** arguments) {
  void* library = count == 3 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
  if (!library) {
    std::fprintf(stderr, "usage: server LIBRARY CALLERS. %s\n", count == 3 ? dlerror() : "");
    return 2;
  }
  int64_t calls = 0;
  for (int next = 0; (next = std::getchar()) != EOF; ++calls) {
    std::ungetc(next, stdin);
    Serve({stdin, stdout}, library, std::stoi(arguments[2]));
  }
  std::printf("%s %s", std::to_string(calls).c_str(), std::to_string(scheduled.load()).c_str());
  return 0;
}
