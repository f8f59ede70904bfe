"""Asks vLLM and llama.cpp for the likeliest tokens after each prefix of a text, on loopback only.

Each gives a list of (token, log-probability) pairs for each token but the last.
"""

import contextlib
import http.client
import json
import os
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

from tests.launch import jobs

TOP = 10
_VLLM_SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONPATH": "",
}


def installed():
    """The servers whose commands are on the PATH."""
    known = {"vllm": vllm, "llama-server": llama_cpp}
    return [server for command, server in known.items() if shutil.which(command)]


def vllm(folder, tokens, adapter=None):
    request = {"folder": folder, "adapter": adapter, "tokens": tokens, "top": TOP}
    with _scratch() as scratch:
        (scratch / "request").write_text(json.dumps(request, default=str))
        script = Path(__file__).with_name("in_vllm.py")
        _run([_beside_vllm(), script, "request", "answer"], scratch, **_VLLM_SETTINGS)
        return json.loads((scratch / "answer").read_text())


def has_trl():
    """Whether TRL is installed in vLLM's environment."""
    return vllm in installed() and _beside_vllm().with_name("trl").exists()


def grpo_in_trl(base):
    """Each step's reward, and its gap between the trainer's and vLLM's log-probabilities."""
    settings = _VLLM_SETTINGS | {"PYTHONPATH": str(Path(__file__).parents[2])}
    settings |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    with _scratch() as scratch:
        script = Path(__file__).with_name("in_trl.py")
        _run([_beside_vllm(), script, base, "answer"], scratch, **settings)
        return json.loads((scratch / "answer").read_text())


def _beside_vllm():
    return Path(shutil.which("vllm")).resolve().with_name("python")


def llama_cpp(folder, tokens, adapter=None):
    with _serving(folder, adapter) as ask:
        settings = {"n_predict": 1, "n_probs": TOP, "temperature": 0}
        # The server holds an answer back that ends inside a character, so choose its token.
        settings["logit_bias"] = [[tokens[-1], 100.0]]
        answers = (
            ask("/completion", prompt=tokens[:end], **settings) for end in range(1, len(tokens))
        )
        return [
            [(each["id"], each["logprob"]) for each in place["top_logprobs"]]
            for answer in answers
            for place in answer["completion_probabilities"]
        ]


def llama_cpp_tokens(folder, text):
    with _serving(folder) as ask:
        return ask("/tokenize", content=text)["tokens"]


@contextlib.contextmanager
def _serving(folder, adapter=None):
    with _scratch() as scratch, socket.socket() as free:
        _convert("convert_hf_to_gguf.py", scratch / "model.gguf", folder)
        command = ["llama-server", "--model", "model.gguf", "--ctx-size", 256, "--parallel", 1]
        if adapter:
            _convert("convert_lora_to_gguf.py", scratch / "lora.gguf", "--base", folder, adapter)
            command += ["--lora", "lora.gguf"]
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()
        command += ["--host", "127.0.0.1", "--port", port, "--threads", 1, "--offline"]
        with jobs.Process(command, scratch) as server:

            def ask(path, **body):
                deadline = time.monotonic() + jobs.PATIENCE
                while (answer := _post(port, path, body)) is None:
                    is_waiting = server.popen.poll() is None and time.monotonic() < deadline
                    assert is_waiting, server.log.read_text()
                    time.sleep(0.1)
                return answer

            yield ask


def _post(port, path, body):
    """The answer, or `None` while the server is starting."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as link:
        try:
            link.request("POST", path, json.dumps(body))
            response = link.getresponse()
        except ConnectionError:
            return None
        assert response.status in (200, 503), response.read()
        return json.load(response) if response.status == 200 else None


def _convert(script, out, *arguments):
    source = Path(os.environ["LLAMA_CPP"]).resolve()
    command = [sys.executable, source / script, *arguments, "--outtype", "f32", "--outfile", out]
    _run(command, out.parent, HF_HUB_OFFLINE="1")


def _run(command, cwd, **env):
    outcome = jobs.execute(command, cwd, **env)
    assert outcome.code == 0, outcome.output[-5000:]


@contextlib.contextmanager
def _scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
