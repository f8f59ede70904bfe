"""What the command line asks of `fp8dist tune`. It needs no torch."""

from pathlib import Path

from fp8dist.launch.job import Job, JobError
from fp8dist.launch.job.schema import Section

DEFAULT_SHARE = 10.0


class Settings(Section):
    out: Path
    share: float | None = None
    """The most matmul work that may stay in high precision, in percent."""
    gap: float | None = None
    """The largest loss gap, in percent."""
    singly: bool = False
    sequences: int = 16

    @property
    def plot(self) -> Path:
        return self.out.with_suffix(".png")

    def check(self, job: Job) -> None:
        """Refuses what cannot work, before any model is loaded."""
        if self.share is not None and self.gap is not None:
            raise JobError("Give one budget: --share or --gap.")
        if self.share is not None and not 0 <= self.share < 100:
            raise JobError(f"--share is a percentage from 0 to below 100, not {self.share:g}.")
        if self.gap is not None and not self.gap > 0:
            raise JobError(f"--gap is a percentage above 0, such as 0.25, not {self.gap:g}.")
        if self.out.suffix not in (".yaml", ".yml"):
            raise JobError(f"--out names a recipe file, which ends in .yaml, not {self.out}.")
        if taken := next((path for path in (self.out, self.plot) if path.exists()), None):
            raise JobError(f"{taken} exists already. Remove it, or choose another --out.")
        if job.float8.recipe == "none":
            raise job.error("float8.recipe", "is none. Name the recipe to tune, such as rowwise.")
        if job.train.start_from is not None:
            raise job.error(
                "train.start_from",
                "tuning reads only model.name. Export that run, give the export as model.name, "
                "and set train.start_from=null.",
            )
        if not (job.model.name and job.model.pretrained):
            raise job.error(
                "model",
                "has no trained weights, and only those tell which layers float8 harms. Train it "
                "for a while, export it, and give that folder as model.name.",
            )
