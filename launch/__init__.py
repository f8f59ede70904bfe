"""The training job: command line, job file, model, data, loop and checkpoints."""
