"""The scaled matmul, of two matrices (`dense`) or of each expert's rows (`grouped`).

Each goes to PyTorch's kernel where that is sound (`native`, `native_grouped`, and `direct` as a
short cut), else to our Triton kernel, else to `emulation`, which is the reference.
`two_levels` holds PyTorch's calls for NVFP4.
"""
