"""Tokenizing a job's files, against the tokenizer's own batched call, and what a long line costs.

python -m benchmarks.tokenize_speed [--tokenizer NAME] [--megabytes N]

Speeds are per second of CPU time, summed over all threads and processes, so they are per core.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from fp8dist.launch.data import corpus
from fp8dist.launch.job.load import load_job
from fp8dist.text import table

TEXT = "".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore").decode()


def text_of(size):
    return (TEXT * (size // len(TEXT) + 1))[:size]


def job_for(files, tokenizer, output_dir):
    overrides = [f"data.files={files}", f"data.tokenizer={tokenizer}", f"output_dir={output_dir}"]
    return load_job("tiny", overrides)


def cpu_seconds(work):
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def speed(args, name, document_size, folder):
    text = text_of(int(args.megabytes * 1e6) // args.files)
    documents = [text[at : at + document_size] for at in range(0, len(text), document_size)]
    lines = "".join(json.dumps({"text": document}) + "\n" for document in documents)
    for number in range(args.files):
        (folder / f"{number}-{name}").write_text(text if name.endswith(".txt") else lines)
    tokenizer = corpus.load_tokenizer(job_for(folder / f"*-{name}", args.tokenizer, folder))
    backend, batch = tokenizer.backend_tokenizer, max(1, 250_000 // document_size)

    def alone():  # its fastest call, on text that is already in memory
        for at in list(range(0, len(documents), batch)) * args.files:
            encoded = backend.encode_batch_fast(
                documents[at : at + batch], add_special_tokens=False
            )
            [encoding.ids for encoding in encoded]

    def ours():
        with tempfile.TemporaryDirectory() as run:
            corpus.prepare(job_for(folder / f"*-{name}", args.tokenizer, run), tokenizer)

    rounds = [(cpu_seconds(alone), cpu_seconds(ours)) for _ in range(args.rounds)]
    speeds = [args.megabytes / statistics.median(times) for times in zip(*rounds, strict=True)]
    ratio = statistics.median(theirs / mine for theirs, mine in rounds)
    return [name, *(f"{figure:.2f}" for figure in (*speeds, ratio))]


def memory(args, path):
    """Megabytes by which this process grows beyond its size after a small file. Linux only."""

    def megabytes(kind):
        return int(Path("/proc/self/status").read_text().split(f"{kind}:")[1].split()[0]) / 1e3

    small = job_for(path.with_name("small.txt"), args.tokenizer, path.with_name("run"))
    tokenizer = corpus.load_tokenizer(small)
    corpus.prepare(small, tokenizer)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = megabytes("VmRSS")
    corpus.prepare(job_for(path, args.tokenizer, path.with_name("run")), tokenizer)
    return megabytes("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, default=8)
    parser.add_argument("--files", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory-of", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.memory_of:
        return print(f"{memory(args, args.memory_of):.0f}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = {"4000.jsonl": 4000, "200.jsonl": 200, "text.txt": 65_536}
        rows = [speed(args, name, size, folder) for name, size in sizes.items()]
        print(table([["files", "tokenizer MB/s", "fp8dist MB/s", "ratio"], *rows], figures=True))
        (folder / "small.txt").write_text(text_of(1000))
        (folder / "long.txt").write_text(text_of(5_000_000))
        (folder / "long.jsonl").write_text(json.dumps({"text": text_of(5_000_000)}) + "\n")
        for path in (folder / "long.txt", folder / "long.jsonl"):
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--memory-of", path]
            used = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
            print(f"5 MB in {path.name}: {used} MB of memory")


if __name__ == "__main__":
    main()
