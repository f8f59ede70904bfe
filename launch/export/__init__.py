"""`fp8dist export`: from a run's checkpoint to a folder for serving."""
