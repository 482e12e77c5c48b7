// Follows a kernel's source. KERNEL is its name.
#pragma once

const unsigned long emulator::arguments_size = sizeof(Arguments);

void emulator::run_kernel(void* const* pointers) {
  Arguments arguments;
  __builtin_memcpy(&arguments, static_cast<const void*>(pointers), sizeof arguments);
  KERNEL(arguments);
}
