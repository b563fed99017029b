"""The CUDA and CPU devices, which apply the same tables to a block."""
