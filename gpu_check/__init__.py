"""The harness of `make gpu-check`. `stages.py` lists its tasks, and `tasks.py` runs them."""
