"""The trainer's kernels. `plain` has each in torch, for any device, and `fused` has its twin for a GPU."""
