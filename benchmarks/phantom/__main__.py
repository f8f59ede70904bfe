"""Runs a command on a GPU that computes nothing. See docs/phantom.md."""

import argparse
import os
import sys

from benchmarks.phantom import process

parser = argparse.ArgumentParser("python -m benchmarks.phantom", description=__doc__)
parser.add_argument("--sm", type=int, default=90, help="the card: 89, 90, 100, 103 or 120")
parser.add_argument("--gpus", type=int, default=1, help="how many cards there are")
parser.add_argument("--values", action="store_true", help="compute small tensors, as a job needs")
parser.add_argument("command", nargs=argparse.PARSER, help="such as: python -m pytest tests/cuda")
args = parser.parse_args()
os.environ.update(PHANTOM_SM=str(args.sm), PHANTOM_GPUS=str(args.gpus))
sys.exit(process.run(args.command, values=args.values))
