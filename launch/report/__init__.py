"""`fp8dist report`: runs' losses beside a baseline, and the layers that float8 harms."""
