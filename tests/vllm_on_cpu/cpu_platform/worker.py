"""Plain torch in place of the kernels that the wheel has only for CUDA, or that interpret badly."""

# This patches torch for a CPU, so it comes first.
from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops
from vllm.model_executor.layers import utils
from vllm.v1.worker.gpu.sample import logprob, sampler
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

interpreted_sample = sampler.gumbel_sample


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache has the shape (blocks, heads, tokens, width). A slot of -1 is padding."""
    real, size = torch.where(slots >= 0)[0], key_cache.shape[2]
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots[real] // size, :, slots[real] % size] = new[real]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **rest):
    assert rest["softcap"] == 0 and rest["sliding_window"] in (None, -1), "Only plain attention runs here."
    edges, size = query_start_loc.tolist(), key_cache.shape[2]
    for start, end, length, blocks in zip(edges, edges[1:], seq_lens.tolist(), block_table, strict=False):
        seen = torch.arange(length)
        keys, values = (cache[blocks[seen // size], :, seen % size] for cache in (key_cache, value_cache))
        heads_first = (each.transpose(0, 1)[None] for each in (query[start:end], keys, values))
        causal = seen <= seen[start - end :, None]
        mixed = scaled_dot_product_attention(*heads_first, causal, scale=scale, enable_gqa=True)
        output[start:end] = mixed[0].transpose(0, 1)


def sample(logits, slots, temperatures, *arguments, **options):
    if temperatures[slots].any():
        return interpreted_sample(logits, slots, temperatures, *arguments, **options)
    return logits.argmax(-1)


def mask(self, logits, batch, requests, words):
    allowed = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), 1, logits.shape[1], "little")
    for request, row in zip(requests, torch.from_numpy(allowed), strict=True):
        logits[batch.req_ids.index(request), row == 0] = -torch.inf


class Worker(CPUWorker):
    def __init__(self, *arguments, **options):
        _cpu_ops.cpu_attn_reshape_and_cache = store
        _cpu_ops.cpu_attention_with_kv_cache = attend
        _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        utils.check_cpu_sgl_kernel = lambda *_: False
        sampler.gumbel_sample = sample
        StructuredOutputsWorker.apply_grammar_bitmask = mask
        logprob.compute_token_logprobs = lambda logits, ids: (
            logits.float().log_softmax(1).gather(1, ids.long())
        )
        super().__init__(*arguments, **options)
