"""Holds `edgellm serve` to the Python API's speed, and soaks it.

    python benchmarks/serving.py export DIR     # qwen3-8b's shape in INT4: random weights, a generated tokenizer
    python benchmarks/serving.py speed DIR      # one client and a full batch against in-process; the cost of a schema
    python benchmarks/serving.py soak DIR       # mixed requests, a fifth of them dropped; errors, held slots, memory

DIR is any bundle with a chat template. Each prints one line of JSON. With --paced no network runs: a step sleeps as
long as qwen3-8b's takes on an H100, which shows the server's own cost on a machine with no GPU.
"""

import http.client
import json
import os
import random
import shutil
import string
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import typer
from prometheus_client.parser import text_string_to_metric_families

import edgellm
from edgellm.api.model import Model
from edgellm.base.artifacts import Artifacts
from edgellm.cli import main
from edgellm.driver import require_gpu
from edgellm.generation.runner import Launched
from edgellm.generation.session import Session
from edgellm.generation.steps import Admit, Decode
from edgellm.runtime.gpu.device import Device
from edgellm.runtime.sampling import Pick

app = typer.Typer(help=__doc__, rich_markup_mode=None, pretty_exceptions_enable=False)
SHAPE = Path(__file__).with_name("shapes") / "qwen3-8b"
CHAT = "/v1/chat/completions"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
# A tokenizer caches thousands of words, so ever new ones would look like a leak until its cache was full.
WORDS = ["".join(random.Random(n).choices(string.ascii_lowercase, k=4)) for n in range(100)]
# Every value is bounded, so a model with random weights meets keys and punctuation as often as a real one does.
ITEM = {"name": {"type": "string", "maxLength": 24}, "count": {"type": "integer", "minimum": 0, "maximum": 999}}
RECORD = {"type": "object", "properties": ITEM, "required": list(ITEM), "additionalProperties": False}
ENDLESS = {"type": "array", "items": RECORD, "minItems": 200}


def generated_tokenizer(size: int) -> Any:
    """Byte-level BPE whose pieces are random words and punctuation. A grammar's cost depends on their number."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special, draw = ["<|im_start|>", "<|im_end|>"], random.Random(0)
    vocabulary = {piece: n for n, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    stems, merges = [*string.ascii_letters, "Ġ", *'",:{}[]'], []
    while len(vocabulary) < size - len(special):
        stem = draw.choice(stems)
        end = draw.choice(string.ascii_lowercase if stem[-1].isalpha() else '",:{}[]Ċ')
        if len(stem) < 12 and stem + end not in vocabulary:
            vocabulary[stem + end] = len(vocabulary)
            merges.append((stem, end))
            stems += [stem + end] * (stem[-1].isalpha() or len(stem) < 3)
    made = Tokenizer(models.BPE(vocabulary, merges))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(special)
    return PreTrainedTokenizerFast(tokenizer_object=made, chat_template=TEMPLATE, eos_token=special[1])


@app.command()
def export(folder: Path, shape: Path = SHAPE, target: str = "auto", max_batch: int = 32) -> None:
    config = json.loads((shape / "config.json").read_text())
    tokenizer = generated_tokenizer(config["vocab_size"])
    with tempfile.TemporaryDirectory() as source:
        tokenizer.save_pretrained(source)
        Path(source, "config.json").write_text(json.dumps(config | {"eos_token_id": tokenizer.eos_token_id}))
        options = {"quantize": "int4", "quantize_head": True, "max_batch": max_batch}
        edgellm.compile(source, target, random_weights=True, **options).save(folder)


class PacedRunner:
    """Steps take their turns on a GPU that is only a clock: 1.9 ms for one row, and 4.2 ms for 32 or for a prefill."""

    speculator = None

    def __init__(self, model: Model) -> None:
        device = SimpleNamespace(current=nullcontext, allocate=lambda _: 0, download=lambda *_: None)
        self.traits, self.machine = model._traits, SimpleNamespace(device=device, close=lambda: None)
        self.vocabulary, self.free_at = model.vocabulary, 0.0
        self.reset = self.resume = lambda: None

    def launch(self, step: Any) -> Launched | None:
        if isinstance(step, Admit):
            return None
        rows = len(step.requests) if isinstance(step, Decode) else 32
        self.free_at = max(self.free_at, time.perf_counter()) + (1.9 + 2.3 * (rows - 1) / 31) / 1e3
        return Launched(step, [self.free_at]) if isinstance(step, Decode) or step.samples else None

    def collect(self, launched: Launched) -> list[list[Pick]]:
        time.sleep(max(launched.events[0] - time.perf_counter(), 0))
        requests = launched.step.requests if isinstance(launched.step, Decode) else [launched.step.request]
        return [[Pick(random.randrange(self.vocabulary - 2))] for _ in requests]


def pace() -> None:
    Model._open = lambda model: Session(PacedRunner(model))


@app.command(hidden=True)
def serve(folder: Path, device: str, paced: bool = False) -> None:
    if paced:
        pace()
    main(["serve", str(folder), "--device", device, "--port", "0"])


class Server:
    def __init__(self, port: int) -> None:
        self.port = port

    @contextmanager
    def sent(self, path: str, body: Any = None) -> Iterator[http.client.HTTPConnection]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            connection.request(method, path, data, {"Content-Type": "application/json"})
            yield connection

    def read(self, path: str, body: Any = None) -> tuple[int, bytes]:
        with self.sent(path, body) as connection, connection.getresponse() as response:
            return response.status, response.read()

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self.read("/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@contextmanager
def started(folder: Path, device: str, paced: bool = False) -> Iterator[Server]:
    command = [sys.executable, __file__, "serve", str(folder), device, *["--paced"] * paced]
    environment = {name: value for name, value in os.environ.items() if name != "EDGELLM_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            while not (line := process.stderr.readline()).startswith("Serving at"):
                sys.stderr.write(line or sys.exit("The server did not start."))
            threading.Thread(target=shutil.copyfileobj, args=[process.stderr, sys.stderr], daemon=True).start()
            yield Server(int(line.rpartition(":")[2]))
        finally:
            process.terminate()


def question(draw: Any = random, words: int = 12) -> list[dict[str, str]]:
    return [{"role": "user", "content": " ".join(draw.choices(WORDS, k=words))}]


@app.command()
def speed(folder: Path, device: str = "cuda", tokens: int = 512, repeats: int = 5, paced: bool = False) -> None:
    """Tokens a second, from the first request's start to the last one's end. Every client streams."""

    def rate(run: Callable[[int, Any], int], clients: int, schema: Any) -> float:
        def once() -> float:
            start = time.perf_counter()
            return run(clients, schema) / (time.perf_counter() - start)

        return round(median([once() for _ in range(1 + repeats)][1:]), 1)  # the first run captures the graphs

    def in_process(clients: int, schema: Any) -> int:
        prompts = [question() for _ in range(clients)]
        answers = model.generate_batch(prompts, tokens, temperature=0, stop_tokens=[], json_schema=schema)
        return sum(answer.stats.new_tokens for answer in answers)

    def client(schema: Any) -> int:
        body = {"messages": question(), "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        body["response_format"] = schema and {"type": "json_schema", "json_schema": {"schema": schema}}
        status, data = server.read(CHAT, body | {"stream_options": {"include_usage": True}})
        if status != 200 or b'data: {"error"' in data:
            sys.exit(f"The server answered {status}: {data[-300:]!r}")
        return json.loads(data.split(b"\n\n")[-3].removeprefix(b"data: "))["usage"]["completion_tokens"]

    def served(clients: int, schema: Any) -> int:
        with ThreadPoolExecutor(clients) as pool:
            return sum(pool.map(client, [schema] * clients))

    if paced:
        pace()
    with closing(edgellm.load(folder, device)) as model:
        counts, schemas = sorted({1, model.manifest.max_batch}), [None] if paced else [None, ENDLESS]
        own = {(n, bool(schema)): rate(in_process, n, schema) for n in counts for schema in schemas}
    with started(folder, device, paced) as server:
        remote = {(n, bool(schema)): rate(served, n, schema) for n in counts for schema in schemas}
    report: dict[str, Any] = {"device": "paced" if paced else require_gpu("").name if device == "cuda" else device}
    for n in counts:
        plain = remote[n, False]
        found = {"in_process": own[n, False], "served": plain, "share": round(plain / own[n, False], 3)}
        if not paced:
            found |= {"in_process_with_schema": own[n, True], "served_with_schema": remote[n, True]}
            found["schema_cost"] = round(1 - remote[n, True] / plain, 3)
        report[f"clients_{n}"] = found
    print(json.dumps(report))


def mixed_request(draw: random.Random, tokens: int) -> tuple[str, dict[str, Any]]:
    chat, limit = question(draw, draw.randint(1, 20)), draw.randint(tokens // 4 + 1, tokens)
    tool = {"type": "function", "function": {"name": "note", "parameters": RECORD}}
    schema = {"type": "json_schema", "json_schema": {"schema": RECORD}}
    path, body = draw.choice(
        [
            (CHAT, {"messages": chat, "max_tokens": limit}),
            (CHAT, {"messages": chat, "max_tokens": limit, "n": 2, "logprobs": True, "top_logprobs": 3}),
            (CHAT, {"messages": chat, "max_tokens": limit, "response_format": schema}),
            (CHAT, {"messages": chat, "max_tokens": limit, "tools": [tool], "tool_choice": "required"}),
            ("/v1/completions", {"prompt": chat[0]["content"], "max_tokens": limit, "stop": ["zz"]}),
            ("/v1/responses", {"input": chat, "max_output_tokens": limit}),
            ("/v1/messages", {"messages": chat, "max_tokens": limit, "system": "Be brief."}),
        ]
    )
    return path, body | {"stream": draw.random() < 0.6, "temperature": draw.choice([0, 1])}


def outcome(server: Server, number: int, tokens: int) -> str:
    """Every fifth is dropped: a stream after its first event or its second, any other after up to 0.2 s."""
    path, body = mixed_request(draw := random.Random(number), tokens)
    if number % 5:
        status, data = server.read(path, body)
        failed = any(mark in data for mark in (b'data: {"error"', b"event: error", b"event: response.failed"))
        return f"error {status}" if status != 200 or failed else "answered"
    with server.sent(path, body) as connection:
        if body["stream"]:
            with connection.getresponse() as response:
                for _ in range(draw.randint(1, 2)):
                    response.read1()
        else:
            time.sleep(0.2 * draw.random())
    return "dropped"


@contextmanager
def free_gpu_memory(device: str) -> Iterator[Callable[[], int]]:
    if device != "cuda":
        yield lambda: 0
        return
    with closing(Device(require_gpu(""), Artifacts([]))) as gpu, gpu.current():
        yield gpu.free_memory


@app.command()
def soak(folder: Path, device: str = "cuda", requests: int = 2000, clients: int = 48, tokens: int = 128) -> None:
    """Memory is read when the server is idle: after a warm-up of a quarter as many requests, and after each quarter."""
    outcomes: Counter[str] = Counter()
    resident, free, quarter = [], [], requests // 4
    with started(folder, device) as server, free_gpu_memory(device) as free_memory, ThreadPoolExecutor(clients) as pool:
        for rows in range(1, int(server.metric("edgellm_slots")) + 1):  # a batch size takes memory at its first use
            batch = {"prompt": ["a"] * rows, "max_tokens": rows + 1, "ignore_eos": True}
            status, _ = server.read("/v1/completions", batch)
            outcomes.update([f"error {status}"] * (status != 200))
        for start in range(-quarter, 4 * quarter, quarter):
            found = Counter(pool.map(lambda n: outcome(server, n + quarter, tokens), range(start, start + quarter)))
            outcomes += found if start >= 0 else Counter({k: v for k, v in found.items() if k.startswith("error")})
            deadline = time.monotonic() + 10
            while server.metric("edgellm_slots_in_use") and time.monotonic() < deadline:
                time.sleep(0.1)
            resident.append(round(server.metric("process_resident_memory_bytes") / 2**20, 1))
            free.append(free_memory())
            print(f"{dict(outcomes)}, {resident[-1]} MiB resident", file=sys.stderr, flush=True)
        report = {
            "outcomes": outcomes,
            "hang_ups_in_progress": server.metric("edgellm_requests_total", status="499"),
            "server_errors": sum(server.metric("edgellm_requests_total", status=status) for status in ("500", "503")),
            "held_slots": server.metric("edgellm_slots_in_use"),
            "waiting": server.metric("edgellm_requests_waiting"),
            "health": server.read("/health")[0],
            "resident_mib": resident,
            "gpu_growth_mib": (free[0] - free[-1]) / 2**20 if device == "cuda" else None,
        }
    print(json.dumps(report))


if __name__ == "__main__":
    app()
