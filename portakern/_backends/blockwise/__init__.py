"""What the Pallas kernels for GPUs and for TPUs share."""
