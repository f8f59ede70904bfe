"""A job's model: where it comes from, how it is sharded, and how it gets its weights."""
