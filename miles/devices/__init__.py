"""The only code that knows a CPU from a CUDA device."""
