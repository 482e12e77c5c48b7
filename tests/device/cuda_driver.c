// A stand-in for the few calls of the CUDA driver that portakern makes. As in the real one, a pool
// gives up a freed block only after a synchronization, and some calls need a current context.
#include <stddef.h>
#include <stdint.h>

enum { kSuccess = 0, kInvalidValue = 1, kInvalidContext = 201 };

typedef struct {
  uint64_t reserved, peak, used, freed_on_stream;
} Pool;

// Tests read and write these through ctypes.
Pool pools[4];
int retained = 0;
Pool* current = NULL;  // A device's pool doubles as its context.

static const size_t kTotal = (size_t)80 << 30;

int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, kSuccess; }
int cuDeviceTotalMem_v2(size_t* total, int device) { return *total = kTotal, kSuccess; }
int cuDeviceGetDefaultMemPool(Pool** pool, int device) { return *pool = pools + device, kSuccess; }
int cuDevicePrimaryCtxRelease_v2(int device) { return --retained, kSuccess; }
int cuCtxPushCurrent_v2(Pool* context) { return current = context, kSuccess; }
int cuCtxPopCurrent_v2(Pool** context) { return *context = current, current = NULL, kSuccess; }

int cuDevicePrimaryCtxRetain(Pool** context, int device) {
  ++retained;
  *context = pools + device;
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = 50 << 20;
  return attribute == 38 ? kSuccess : kInvalidValue;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  if (!current) return kInvalidContext;
  *free = kTotal - current->reserved;
  *total = kTotal;
  return kSuccess;
}

int cuCtxSynchronize(void) {
  if (!current) return kInvalidContext;
  current->used -= current->freed_on_stream;
  current->freed_on_stream = 0;
  return kSuccess;
}

int cuMemPoolGetAttribute(Pool* pool, int attribute, uint64_t* value) {
  *value = attribute == 5 ? pool->reserved : pool->peak;
  return attribute == 5 || attribute == 6 ? kSuccess : kInvalidValue;
}

int cuMemPoolTrimTo(Pool* pool, size_t keep) {
  pool->reserved = pool->used > keep ? pool->used : keep;
  return kSuccess;
}
