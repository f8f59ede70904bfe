"""A job under way: its set-up and loop, and the checkpoints and logs in its `output_dir`."""
