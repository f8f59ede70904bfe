"""One worker of `fp8dist tune`. It takes the settings as JSON, the job and its overrides."""

import functools
import sys

from fp8dist.launch.run.worker import main
from fp8dist.launch.tune.run import tune
from fp8dist.launch.tune.settings import Settings

if __name__ == "__main__":
    main(
        sys.argv[2],
        sys.argv[3:],
        functools.partial(tune, Settings.model_validate_json(sys.argv[1])),
    )
