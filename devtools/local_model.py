"""A small real model behind a private Ollama or llama-server."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import huggingface_hub

from devtools.programs import CACHE, answers, free_port, install, say, serving

OLLAMA_VERSION = "0.24.0"
WEIGHTS = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WEIGHT_FILES = ["model.safetensors", "*config.json", "tokenizer.json", "special_tokens_map.json"]
MODEL = "smollm2-tools"
BASE_MODEL = f"{MODEL}-base"
"""The same weights without a template for tools."""

_HERE = Path(__file__).parent


class DownloadError(Exception):
    """The model's weights could not be fetched."""


@dataclass(frozen=True)
class LocalOllama:
    url: str
    program: Path
    environment: dict[str, str]

    def has(self, model: str) -> bool:
        reply = httpx2.post(f"{self.url}/api/show", json={"model": model}, trust_env=False)
        return reply.is_success

    def create(self, model: str, modelfile: str, *options: str) -> None:
        path = CACHE / "Modelfile"
        path.write_text(modelfile, encoding="utf-8")
        done = subprocess.run(
            [self.program, "create", model, "-f", path, *options],
            env=self.environment,
            # Ollama's spinner floods a log file, so it is shown on a terminal only.
            stderr=None if sys.stderr.isatty() and options else subprocess.PIPE,
            text=True,
            check=False,
        )
        if done.returncode:
            raise RuntimeError(f"Ollama could not create {model}. {(done.stderr or '')[-500:]}")


@contextmanager
def local_ollama() -> Iterator[LocalOllama]:
    """Serve `MODEL` on a free loopback port, and stop the server afterwards."""
    programs = install(f"ollama =={OLLAMA_VERSION} cpu*", CACHE / f"ollama-{OLLAMA_VERSION}")
    host = f"127.0.0.1:{free_port()}"
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(CACHE),
        "OLLAMA_HOST": host,
        "OLLAMA_MODELS": str(CACHE / "models"),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_MAX_LOADED_MODELS": "1",
    }
    server = LocalOllama(f"http://{host}", programs / "ollama", environment)
    with serving([server.program, "serve"], lambda: answers(server.url), env=environment):
        if not server.has(BASE_MODEL):
            _import_weights(server)
        server.create(MODEL, (_HERE / "Modelfile").read_text(encoding="utf-8"))
        yield server


@contextmanager
def local_llama_server() -> Iterator[str]:
    """Serve the model that `local_ollama` has set up, and yield the base URL."""
    programs = install("llama.cpp * cpu*", CACHE / "llama.cpp")
    port = free_port()
    command: list[str | Path] = [
        *(programs / "llama-server", "--model", _model_file(), "--offline", "--jinja"),
        *("--chat-template-file", _HERE / "chat-template.jinja", "--ctx-size", "1024"),
        *("--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--parallel", "1"),
    ]
    with serving(command, lambda: answers(f"http://127.0.0.1:{port}/health")):
        yield f"http://127.0.0.1:{port}/v1"


def _model_file() -> Path:
    """The GGUF that Ollama made of the weights."""
    manifest = next((CACHE / "models" / "manifests").rglob(f"{BASE_MODEL}/latest"))
    layers = json.loads(manifest.read_bytes())["layers"]
    digest = next(layer["digest"] for layer in layers if layer["mediaType"].endswith(".model"))
    return CACHE / "models" / "blobs" / str(digest).replace(":", "-")


def _import_weights(server: LocalOllama) -> None:
    say(f"Downloading {WEIGHTS} (3.4 GB, Apache-2.0) into {CACHE}.")
    say("The set-up needs 12 GB of disk for a minute; 1.9 GB stay.")
    weights = CACHE / "weights"
    try:
        huggingface_hub.snapshot_download(WEIGHTS, local_dir=weights, allow_patterns=WEIGHT_FILES)
    except (OSError, httpx2.HTTPError) as error:
        raise DownloadError(f"Could not download {WEIGHTS}: {error}") from error
    say("Converting the model to 8 bits. This takes about a minute.")
    server.create(BASE_MODEL, "FROM ./weights\n", "--quantize", "q8_0")
    shutil.rmtree(weights)
    # The conversion leaves two full-size copies of the weights behind.
    kept = _model_file()
    for blob in kept.parent.iterdir():
        if blob.stat().st_size > kept.stat().st_size:
            blob.unlink()
