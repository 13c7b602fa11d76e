"""`--engine vllm`, beyond the conformance suite. With no GPU, `.ci/vllm-env` makes an environment for it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("vllm")

import psutil
import tiny
import torch
from test_conformance import PROMPTS, TARGETS
from vllm_server import command_serving

from ctrlkit import ControlledModel, CtrlkitError

pytestmark = pytest.mark.slow
# Two workers share the model, read prompts in chunks, and have so small a cache that they must preempt.
SPLIT_AND_CRAMPED = {
    "tensor-parallel-size": 2,
    "max_model_len": 96,
    "max_num_batched_tokens": 24,
    "block_size": 32,
    "num_gpu_blocks_override": 5,
}


@pytest.fixture(scope="module")
def served(guide, tmp_path_factory):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two CUDA devices, or none")
    options = [f"--engine-option={name}={value}" for name, value in SPLIT_AND_CRAMPED.items()]
    command = ["ctrlkit", "serve", guide, "--engine", "vllm", "--dtype", "float32", "--batch-size", 8]
    with command_serving([*command, *options], tmp_path_factory.mktemp("served") / "log") as found:
        yield found


def ask(client, prompt, controls, **options):
    body = {"messages": [{"role": "user", "content": prompt}], "controls": controls, "temperature": 0}
    return client.post("/v1/chat/completions", json=body | options)


def test_the_api_on_two_workers_gives_the_local_engines_answers(served, guide):
    prompts, targets = [*PROMPTS, "the dog? " * 6], [*TARGETS, {"word_count": 24}]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda *each: ask(served, *each, max_tokens=40), prompts, targets))
    expected = tiny.open_toy(guide).generate_batch(prompts, targets, max_tokens=40)
    assert [each.json()["choices"][0]["message"]["content"] for each in replies] == [r.text for r in expected]
    assert sum("Worker_TP" in " ".join(each.cmdline()) for each in served.process.children(True)) == 2


def test_workers_that_sample_stay_in_step(served, guide):
    options = {"temperature": 1.2, "seed": 5}
    lines = ask(served, "the cat?", {"word_count": 9}, stream=True, **options).text.splitlines()
    chunks = [json.loads(line[5:])["choices"][0]["delta"] for line in lines if line.startswith("data: {")]
    expected = tiny.open_toy(guide).generate("the cat?", {"word_count": 9}, **options).text
    assert "".join(each.get("content") or "" for each in chunks) == expected


def test_nothing_listens_beyond_this_machine(served):
    sockets = [c for each in served.process.children(True) for c in each.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} <= {"127.0.0.1", "::1"}


def test_a_prompt_too_long_for_vllm_is_the_clients_fault(served):
    reply = ask(served, "the cat? " * 40, {"word_count": 5})
    assert reply.status_code == 400 and "too long" in reply.json()["error"]["message"]


def test_if_vllm_dies_the_server_says_so(served):
    for process in served.process.children():
        if "EngineCore" in " ".join(process.cmdline()):
            process.terminate()
            process.wait(30)
    assert ask(served, "the cat?", {"word_count": 5}).status_code == 500
    health = served.get("/health")
    assert (health.status_code, health.json()["status"]) == (503, "stopped")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensor_paralel_size": 2}, "no option 'tensor_paralel_size'"),
        ({"speculative_config": {"method": "ngram"}}, "speculative decoding"),
        ({"logprobs_mode": "processed_logits"}, "needs vLLM's logprobs_mode"),
        ({"quantization": "fp9"}, "fp9"),
    ],
)
def test_a_bad_option_is_refused(guide, options, cause):
    with pytest.raises(CtrlkitError, match=cause):
        ControlledModel.from_pretrained(guide, engine="vllm", engine_options=options)


def test_another_model_is_refused_before_vllm_starts(guide, base):
    with pytest.raises(CtrlkitError, match="has other weights"):
        ControlledModel.from_pretrained(guide, engine="vllm", engine_options={"model": base})


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("options", [{}, {"quantization": "fp8_per_tensor"}])
def test_a_card_meets_targets_in_16_bits_and_quantised(tmp_path, options):
    # A card's attention kernels need wider heads than the other toys have.
    base = tiny.pretrain(tiny.make_base(tmp_path / "base", hidden_size=256), steps=300)
    folder = tiny.train_guide(base, tmp_path / "guide")
    options = options | {"gpu_memory_utilization": 0.2}
    model = ControlledModel.from_pretrained(folder, engine="vllm", dtype="bfloat16", engine_options=options)
    results = model.generate_batch(["the cat?"] * 20, [{"word_count": n} for n in range(1, 21)])
    assert sum(not result.missed for result in results) >= 19
