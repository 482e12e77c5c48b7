// A real PJRT plugin under another name: XLA's CPU plugin, with the platform's name and the memory
// statistics replaced. Build with -DNAME and -DWRAPPED, the path of that plugin.
#include <dlfcn.h>
#include <string.h>

#include "pjrt_c_api.h"

// Tests write these through ctypes. A negative figure is one that the allocator does not keep.
struct {
  int64_t in_use, peak, limit, reserved, pool, peak_pool;
} figures[4];
int reports_memory = 0;

static PJRT_Api api;
static PJRT_Device_MemoryStats* no_memory_stats;

static PJRT_Error* platform_name(PJRT_Client_PlatformName_Args* args) {
  args->platform_name = NAME;
  args->platform_name_size = strlen(NAME);
  return NULL;
}

#define REPORT(field, figure) args->field##_is_set = (args->field = figures[i].figure) >= 0

static PJRT_Error* memory_stats(PJRT_Device_MemoryStats_Args* args) {
  if (!reports_memory) return no_memory_stats(args);
  PJRT_Device_LocalHardwareId_Args id = {sizeof id, NULL, args->device, 0};
  api.PJRT_Device_LocalHardwareId(&id);
  const int i = id.local_hardware_id % 4;
  args->bytes_in_use = figures[i].in_use;
  REPORT(peak_bytes_in_use, peak);
  REPORT(bytes_limit, limit);
  REPORT(bytes_reserved, reserved);
  REPORT(pool_bytes, pool);
  REPORT(peak_pool_bytes, peak_pool);
  args->num_allocs_is_set = args->largest_alloc_size_is_set = false;
  args->peak_bytes_reserved_is_set = args->bytes_reservable_limit_is_set = false;
  args->largest_free_block_bytes_is_set = false;
  return NULL;
}

const PJRT_Api* GetPjrtApi(void) {
  const PJRT_Api* (*wrapped)(void) = dlsym(dlopen(WRAPPED, RTLD_NOW), "GetPjrtApi");
  api = *wrapped();
  no_memory_stats = api.PJRT_Device_MemoryStats;
  api.PJRT_Client_PlatformName = platform_name;
  api.PJRT_Device_MemoryStats = memory_stats;
  return &api;
}
