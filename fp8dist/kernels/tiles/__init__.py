"""What the Triton kernels of all operations share. Only `tiling` and `zeros` do without Triton."""
