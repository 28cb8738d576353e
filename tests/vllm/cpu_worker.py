"""vLLM's wheel lacks its CPU kernels. This worker stands in for those of attention."""

import torch
from vllm import _cpu_ops
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.worker.cpu_worker import CPUWorker


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [block, head, slot, dim]."""
    tokens = (slots >= 0).nonzero().flatten()
    block, slot = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[block, :, slot], value_cache[block, :, slot] = key[tokens], value[tokens]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **how):
    starts = query_start_loc.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens, block_table, strict=False):
        blocks = blocks[: -(-length // key_cache.shape[2])].long()
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        k, v = (t.repeat_interleave(query.shape[1] // len(t), 0) for t in (k, v))
        scores = query[start:end].transpose(0, 1) @ k.mT * how["scale"]
        scores = scores.masked_fill(~visible, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if how["s_aux"] is not None:  # gpt-oss has a sink in each head
            total = total.logaddexp(how["s_aux"][:, None, None])
        output[start:end] = ((scores - total).exp().to(v.dtype) @ v).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda *_: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = store
_cpu_ops.cpu_attention_with_kv_cache = attend
CPUAttentionBackend.supports_batch_invariance = classmethod(lambda _: True)


class Worker(CPUWorker):
    pass
