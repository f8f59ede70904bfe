"""One worker of a job: `torchrun … -m fp8dist.launch JOB.yaml [key=value …]`."""

import gc
import sys

USAGE = """usage: torchrun [flags] -m fp8dist.launch JOB.yaml [key=value ...]
`fp8dist train JOB.yaml` starts torchrun for you. See `fp8dist --help`."""

if __name__ == "__main__":
    if len(sys.argv) < 2 or {"-h", "--help"} & {*sys.argv}:
        print(USAGE)
        sys.exit(2 if len(sys.argv) < 2 else 0)

    # Collections would take a third of the import's time, and later walk all that it made.
    gc.disable()
    from fp8dist.launch.run.worker import main

    gc.freeze()
    gc.enable()
    main(sys.argv[1], sys.argv[2:])
