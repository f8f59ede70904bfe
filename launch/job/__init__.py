"""What a job says, and the record of it that its run keeps."""

from fp8dist.launch.job.errors import Exit, JobError, as_job_error, warn
from fp8dist.launch.job.schema import Job

__all__ = ["Exit", "Job", "JobError", "as_job_error", "warn"]
