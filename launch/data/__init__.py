"""From a job's files to each rank's micro-batches."""
