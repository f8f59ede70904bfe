"""Data files and tokenizers for the tests of a job's data."""

import functools
import json

from fp8dist.launch.data import corpus
from fp8dist.launch.job.load import load_job
from tests.launch.jobs import TOY


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def prepare(*overrides, tokenizer=None):
    """The toy job and its corpus, in the working directory."""
    job = load_job(TOY, ["output_dir=run", *overrides])
    return job, corpus.prepare(job, tokenizer or corpus.load_tokenizer(job))


def ids(tokens):
    return tokens.read(0, tokens.length).tolist()


def text_of(tokens):
    """The documents, where the tokens are bytes."""
    return bytes(ids(tokens)).decode().split("\0")[:-1]


@functools.cache
def reference_text():
    from pydoc_data.topics import topics

    return "".join(topics[name] for name in sorted(topics))


def trained_tokenizer(kind, special_tokens=("<s>", "</s>")):
    """A small BPE that splits text as GPT-2 (ByteLevel), T5 (Metaspace) or Llama 2 (Prepend)."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
    from tokenizers import pre_tokenizers as splitters
    from transformers import PreTrainedTokenizerFast

    backend, alphabet = Tokenizer(models.BPE()), []
    backend.pre_tokenizer = splitters.Metaspace()
    if kind == "ByteLevel":
        backend.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), splitters.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=[*special_tokens], initial_alphabet=alphabet
    )
    backend.train_from_iterator([reference_text()[:20_000]], trainer)
    if kind == "Prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.pre_tokenizer, backend.normalizer = None, normalizers.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
