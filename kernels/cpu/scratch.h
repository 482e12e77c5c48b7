// The kernels' working memory.
#pragma once

#include <algorithm>
#include <new>
#include <utility>

#include "simd.h"

namespace portakern {

// Uninitialised bytes, aligned to a cache line, that grow on demand. Only the thread that owns
// them may reserve them.
class ScratchBytes {
 public:
  ScratchBytes() = default;
  ScratchBytes(const ScratchBytes&) = delete;
  ScratchBytes& operator=(const ScratchBytes&) = delete;
  ~ScratchBytes() { Release(); }

  // A thread_local scratch lasts as long as its thread, where nothing else can free it. So a thread
  // holds one of these while it works, and frees its large scratch when the outermost ends.
  struct Scope {
    Scope() { ++open_scopes_; }
    ~Scope() {
      if (--open_scopes_ > 0) return;
      while (first_large_) first_large_->Release();
    }
  };

 protected:
  void* Reserve(int64_t bytes) {
    if (bytes <= capacity_ && data_) return data_;
    Release();
    data_ = ::operator new(bytes, kAlign);
    capacity_ = bytes;
    if (bytes > kMostKept) next_large_ = std::exchange(first_large_, this);
    return data_;
  }

  void* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlign{kCacheLine};
  // More than a model's shapes ask of any thread_local one, so that those are allocated only once.
  static constexpr int64_t kMostKept = 1 << 20;

  void Release() {
    if (std::exchange(capacity_, 0) > kMostKept) {
      ScratchBytes** link = &first_large_;
      while (*link != this) link = &(*link)->next_large_;
      *link = next_large_;
    }
    ::operator delete(std::exchange(data_, nullptr), kAlign);
  }

  static inline thread_local int open_scopes_ = 0;
  static inline thread_local ScratchBytes* first_large_ = nullptr;
  ScratchBytes* next_large_ = nullptr;
  void* data_ = nullptr;
  int64_t capacity_ = 0;
};

template <class T>
class Scratch : ScratchBytes {
 public:
  T* Reserve(int64_t count) {
    return static_cast<T*>(ScratchBytes::Reserve(count * int64_t{sizeof(T)}));
  }

  T* ReserveZeros(int64_t count) {
    std::fill_n(Reserve(count), count, T{});
    return data();
  }

  T* data() const { return static_cast<T*>(ScratchBytes::data()); }
};

}  // namespace portakern
