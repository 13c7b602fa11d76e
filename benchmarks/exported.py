"""An exportable checkpoint under llama-server, unquantised and at Q8_0.

python benchmarks/exported.py runs/exportable verbosityctrl-val.jsonl

Needs llama.cpp's llama-server and llama-quantize on PATH.
"""

import argparse
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from urllib.request import ProxyHandler, Request, build_opener

from common import evaluation_rows, hardware, print_table, save_samples

from ctrlkit.core.messages import user_text
from ctrlkit.core.terminal import progress
from ctrlkit.evaluation.cases import own_cases
from ctrlkit.evaluation.metrics import control_metrics, is_looping, mean
from ctrlkit.evaluation.report import show
from ctrlkit.export import export_model
from ctrlkit.store.hub import locate
from ctrlkit.store.manifest import Manifest, read_manifest


def call(url: str, body: dict | None = None) -> dict:
    data = None if body is None else json.dumps(body).encode()
    request = Request(url, data, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=1800) as reply:
        return json.load(reply)


@contextmanager
def llama_server(model: Path, *options: object) -> Iterator[str]:
    """Yields the address of a server on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", port, "--jinja", *options]
    with (
        TemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as server,
    ):
        try:
            url = f"http://127.0.0.1:{port}"
            while server.poll() is None and not _is_ready(url):
                time.sleep(0.05)
            if server.poll() is not None:
                log.seek(0)
                raise RuntimeError(f"llama-server stopped:\n{log.read()[-2000:]}")
            yield url
        finally:
            server.kill()


def _is_ready(url: str) -> bool:
    with suppress(OSError):
        return call(f"{url}/health")["status"] == "ok"
    return False


def answer_all(url: str, manifest: Manifest, cases: list, parallel: int, request: dict) -> list[dict]:
    def answer(case) -> dict:
        controls = {goal.dial.name: goal.middle for goal in manifest.goals(case.controls, clamp=True)}
        body = {"messages": case.row.messages, **request}
        try:
            reply = call(
                f"{url}/v1/chat/completions", body | {"chat_template_kwargs": {"controls": controls}}
            )
            text, reason = reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]
        except OSError as error:
            text, reason = "", f"error: {error}"
        prompt = user_text(case.row.messages)
        gauges = [dial.gauge for dial in manifest.dials if dial.gauge and text]
        achieved = {gauge.name: gauge.measure(text, prompt) for gauge in gauges}
        return {"prompt": prompt, "controls": controls, "text": text, "achieved": achieved, "finish": reason}

    with ThreadPoolExecutor(parallel) as pool:
        return list(progress(pool.map(answer, cases), "Answering", len(cases), "answer"))


def cells(samples: list[dict], dial) -> dict[str, str]:
    asked = [sample for sample in samples if dial.name in sample["controls"]]
    found = control_metrics(
        [(dial.goal(s["controls"][dial.name]), s["achieved"].get(dial.name)) for s in asked]
    )
    return {
        "n": str(len(asked)),
        "Within 10%": show(found["cpr@0.1"], "%"),
        "Within 5%": show(found["cpr@0.05"], "%"),
        "Exact": show(found["cpr"], "%"),
        "MAE": show(found["mae"]),
        "Looping": show(mean(is_looping(sample["text"]) for sample in asked), "%"),
        "Cut short": str(sum(sample["finish"] == "length" for sample in asked)),
        "Failed": str(sum(sample["finish"].startswith("error") for sample in asked)),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("file")
    parser.add_argument("--limit", type=int, help="rows of the file")
    parser.add_argument("--parallel", type=int, default=8, help="requests at once")
    parser.add_argument("--sampling", type=json.loads, default={}, help="JSON for each request, else greedy")
    parser.add_argument("--only", choices=("F32", "Q8_0"))
    parser.add_argument("--threads", type=int, default=-1, help="llama-server's")
    parser.add_argument("--output", type=Path, default=Path("runs/exported"))
    arguments = parser.parse_args(argv)
    if not (shutil.which("llama-server") and shutil.which("llama-quantize")):
        parser.error("llama-server and llama-quantize must be on PATH")
    print(hardware())

    manifest = read_manifest(locate(arguments.checkpoint))
    cases = own_cases(evaluation_rows(arguments.file)[: arguments.limit], manifest.dials, {}, 0)
    context = arguments.parallel * min(manifest.context_length, 2048)
    options = "--parallel", arguments.parallel, "--ctx-size", context, "--threads", arguments.threads
    table, request = {}, {"temperature": 0, "seed": 0, "max_tokens": 2 * manifest.longest_answer}
    with TemporaryDirectory() as folder:
        exact = export_model(arguments.checkpoint, Path(folder, "F32.gguf"), to="gguf")
        quantised = Path(folder, "Q8_0.gguf")
        subprocess.run(["llama-quantize", exact, quantised, "Q8_0"], check=True, capture_output=True)
        for model in (each for each in (exact, quantised) if arguments.only in (None, each.stem)):
            with llama_server(model, *options) as url:
                samples = answer_all(url, manifest, cases, arguments.parallel, request | arguments.sampling)
            save_samples(arguments.output, model.stem, samples)
            table |= {f"{d.name}, {model.stem}": cells(samples, d) for d in manifest.dials if d.gauge}
    print_table(f"{manifest.method} under llama-server, {arguments.sampling or 'greedy'}", table)


if __name__ == "__main__":
    main()
