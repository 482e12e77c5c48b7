"""The built-in backends. Each hands over its kernels exactly as a vendor does."""
