"""`fp8dist eval`: the validation loss of a run, a checkpoint or an untrained job."""
