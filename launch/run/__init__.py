"""A job's `output_dir`: its record, its lock, its checkpoints and its logs."""
