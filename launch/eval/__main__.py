"""One worker of `fp8dist eval`. It takes a run or a job, and its overrides."""

import functools
import sys

from fp8dist.launch.eval.run import evaluate
from fp8dist.launch.eval.subject import load_subject
from fp8dist.launch.run.worker import main

if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:], functools.partial(evaluate, sys.argv[1]), load_subject)
