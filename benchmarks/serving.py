"""One client and many, against ctrlkit, `transformers serve` and `llama-server`, in one run.

python benchmarks/serving.py runs/word_count --gguf model.gguf

Each server in turn gets the same prompts, seeds and token limit: all at once, and then one at a time.
`transformers serve` runs the guide's model in float32, and `llama-server` the GGUF file. Neither has dials,
so their answers can end sooner: the table shows the mean length. ctrlkit runs each in turn.

With a GPU and the `vllm` extra, `--only vllm vllm-plugin ctrlkit-vllm` shows what dials cost in vLLM.
"""

import argparse
import asyncio
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

import openai
import torch
from common import hardware, print_table

from ctrlkit.data.starter_set import held_out_rows
from ctrlkit.model import loading
from ctrlkit.store.hub import locate
from ctrlkit.store.manifest import read_manifest

SERVERS = ("ctrlkit", "ctrlkit-llama", "transformers", "transformers-batched", "llama-server")
VLLM_SERVERS = ("vllm", "vllm-plugin", "ctrlkit-vllm")
_SECONDS_TO_START = 300


class Answer(NamedTuple):
    text: str
    tokens: int
    first_text: float
    """Seconds until some text arrived."""


@contextmanager
def running(command: list[str], log: Path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, address = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        process = subprocess.Popen([*command, *address], stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + _SECONDS_TO_START
        while not is_healthy(url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("The server didn't start.")
            time.sleep(0.25)
        yield url
    except Exception:
        print(log.read_text()[-2000:], file=sys.stderr)
        raise
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()


def is_healthy(url: str) -> bool:
    try:
        with urlopen(f"{url}/health", timeout=_SECONDS_TO_START):
            return True
    except OSError:
        return False


async def answer(client: openai.AsyncOpenAI, request: dict) -> Answer:
    start, first, text, tokens = time.perf_counter(), None, "", 0
    options = {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await client.chat.completions.create(**request, **options):
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
        if text and first is None:
            first = time.perf_counter()
    return Answer(text, tokens, (first or time.perf_counter()) - start)


async def measure(url: str, requests: list[dict], warm_up: int) -> dict[str, str]:
    # llama-server sometimes drops a connection that is kept open.
    headers = {"Connection": "close"}
    async with openai.AsyncOpenAI(
        base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=1800, default_headers=headers
    ) as client:
        # On another prompt, so that no server has the timed ones in its cache.
        other = requests[0] | {"messages": held_out_rows()[-1].messages}
        while warm_up > 0:
            warm_up -= max(1, (await answer(client, other)).tokens)
        await asyncio.gather(
            *(answer(client, other | {"max_tokens": 2 + i % 4}) for i in range(len(requests)))
        )

        start = time.perf_counter()
        together = await asyncio.gather(*(answer(client, request) for request in requests))
        middle = time.perf_counter()
        alone = [await answer(client, request) for request in requests]
        end = time.perf_counter()

    one = sum(each.tokens for each in alone) / (end - middle)
    many = sum(each.tokens for each in together) / (middle - start)
    same, count = sum(a.text == b.text for a, b in zip(alone, together, strict=True)), len(requests)
    waits = (statistics.median(each.first_text for each in answers) for answers in (alone, together))
    return {
        "Tokens/s, 1 client": f"{one:.1f}",
        f"Tokens/s, {count} clients": f"{many:.1f}",
        "Gain": f"{many / one:.1f}x",
        f"Seconds to first text, 1 / {count}": " / ".join(f"{wait:.2f}" for wait in waits),
        "Tokens an answer": f"{statistics.mean(each.tokens for each in together):.0f}",
        "Same text as alone": f"{same} of {count}",
    }


def with_dials(requests: list[dict], words: int, decoding: str, limited: bool) -> list[dict]:
    """Each client asks for a length of its own, from `words` up."""
    return [
        {key: value for key, value in request.items() if limited or key != "max_tokens"}
        | {"extra_body": {"controls": {"word_count": words + i}, "decoding": decoding, "clamp": True}}
        for i, request in enumerate(requests)
    ]


def for_plugin(requests: list[dict], words: int) -> list[dict]:
    return [
        each | {"extra_body": {"vllm_xargs": {"word_count": words + i}}} for i, each in enumerate(requests)
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", help="a word_count guide")
    parser.add_argument("--gguf", help="its model, for llama.cpp")
    parser.add_argument("--llama-server", default="llama-server", help="the program's path")
    parser.add_argument("--only", nargs="+", choices=SERVERS + VLLM_SERVERS, default=SERVERS)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64, help="the limit on each answer")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--warm-up", type=int, default=200, help="tokens to generate before timing")
    parser.add_argument("--search", action="store_true", help="also time whole answers with the search")
    arguments = parser.parse_args()
    if any("llama" in name for name in arguments.only) and not Path(arguments.gguf or "").is_file():
        parser.error("llama.cpp needs --gguf FILE. To go without, name the other servers in --only.")
    if "llama-server" in arguments.only and not shutil.which(arguments.llama_server):
        parser.error("Can't find llama-server. To go without, name the other servers in --only.")
    if not 1 < arguments.clients < len(held_out_rows()):
        parser.error(f"--clients must be from 2 to {len(held_out_rows()) - 1}.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    checkpoint, clients, tokens = locate(arguments.checkpoint), arguments.clients, arguments.tokens
    device, threads = str(loading.choose_device()), torch.get_num_threads()
    print(f"{hardware()}, {threads} threads")

    with tempfile.TemporaryDirectory() as scratch:
        base, file, table = read_manifest(checkpoint).base_model, Path(arguments.gguf or "").name, {}
        ours = [sys.executable, "-m", "ctrlkit", "serve", str(checkpoint)]
        exact = ["--device", device, "--dtype", "float32"]
        peer = [sys.executable, "-m", "transformers.cli.transformers", "serve", base, *exact]
        # Left alone, the paged cache takes most of the machine's memory.
        cache = ["--cb-block-size", "32", "--cb-num-blocks", str(clients * (tokens // 32 + 8))]
        slots = ["--parallel", str(clients), "--ctx-size", str(clients * (tokens + 256))]
        sizes = {"max-model-len": 2 * tokens + 1024, "max-num-seqs": clients}
        stock = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", base]
        stock += [f"--{name}={value}" for name, value in sizes.items()]
        os.environ["CTRLKIT_DIALS"] = str(checkpoint)
        commands = {
            "vllm": stock,
            "vllm-plugin": [*stock, "--logits-processors", "ctrlkit.vllm:Dials"],
            "ctrlkit-vllm": [*ours, "--engine=vllm", *(f"--engine-option={k}={v}" for k, v in sizes.items())],
            "ctrlkit": [*ours, *exact],
            "ctrlkit-llama": [*ours, "--engine", "llama.cpp", "--gguf", arguments.gguf],
            "transformers": peer,
            "transformers-batched": [*peer, "--continuous-batching", *cache, "--cb-max-batch-tokens", "512"],
            "llama-server": [arguments.llama_server, "-m", arguments.gguf, "--threads", str(threads), *slots],
        }
        titles = {
            "vllm": "`vllm serve`",
            "vllm-plugin": "`vllm serve` with dials",
            "ctrlkit-vllm": "ctrlkit on vLLM",
            "ctrlkit": "ctrlkit",
            "ctrlkit-llama": f"ctrlkit on llama.cpp, {file}",
            "transformers": "`transformers serve`",
            "transformers-batched": "`transformers serve --continuous-batching`",
            "llama-server": f"`llama-server`, {file}",
        }
        for name in arguments.only:
            shared = {"temperature": arguments.temperature, "max_tokens": tokens}
            has_dials, label = name.startswith("ctrlkit"), titles[name]
            shared["model"] = "ctrlkit" if has_dials else base
            rows = held_out_rows()[:clients]
            requests = [{"messages": row.messages, "seed": i, **shared} for i, row in enumerate(rows)]
            if has_dials:
                loads = {f"{label}, `single-pass`": with_dials(requests, tokens, "single-pass", limited=True)}
                if arguments.search:
                    loads[f"{label}, `search`"] = with_dials(
                        requests, tokens * 2 // 3, "search", limited=False
                    )
            else:
                loads = {label: for_plugin(requests, tokens) if name == "vllm-plugin" else requests}
            with running(commands[name], Path(scratch, "log")) as url:
                for title, load in loads.items():
                    table[title] = asyncio.run(measure(url, load, arguments.warm_up))
                    print(title, table[title], file=sys.stderr)
    heading = f"Serving: {clients} prompts, up to {tokens} tokens each, temperature {arguments.temperature:g}"
    print_table(f"{heading}. Only tokens that a client receives are counted.", table)


if __name__ == "__main__":
    main()
