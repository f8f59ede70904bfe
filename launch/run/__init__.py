"""A job under way: its set-up and loop, and the checkpoints and logs in its `output_dir`."""

from fp8dist.launch.export import for_export  # noqa: F401
