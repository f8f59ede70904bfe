"""`fp8dist plan`: a job's step on fake tensors, at any world size."""
