// A stand-in for the HIP runtime. Card n has n + 1 GiB free, of 64.
#include <stddef.h>

int current = 0;

int hipGetDevice(int* device) { return *device = current, 0; }
int hipSetDevice(int device) { return current = device, 0; }

int hipMemGetInfo(size_t* free, size_t* total) {
  *free = (size_t)(current + 1) << 30;
  *total = (size_t)64 << 30;
  return 0;
}
