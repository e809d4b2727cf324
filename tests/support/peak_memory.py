"""Trains a transformers model on the second device, and measures the most memory that it holds."""

import contextlib
import gc

import second_device
import torch
from second_device import DEVICE

import slimstep.optim


@contextlib.contextmanager
def gpu_kernels():
    """Give the device kernels that a GPU has, where torch would use several operators or raise.

    Attention is the CPU's flash attention. That has no dropout, which on a GPU takes no memory.
    """

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(
                ~attn_mask, -torch.inf
            )
        if attn_mask is not None:  # The kernel gives no gradient to a mask, such as T5's bias.
            attn_mask = attn_mask.detach()
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
        )[0]

    def histogram(integers, bins, min, max):
        return (integers[:, None] == torch.arange(bins, device=integers.device)).sum(0)

    def silu_backward(grad, x):
        return torch.ops.aten.silu_backward.grad_input(grad, x, grad_input=torch.empty_like(x))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", attention, "AutogradPrivateUse1")
        library.impl("histc", histogram, "AutogradPrivateUse1")
        library.impl("silu_backward", silu_backward, "PrivateUse1")
        yield


def prepare(model, optimizer, stream=False, **options):
    """The optimizer for one of the ways in `slimstep estimate --json`, with the model in place."""
    if stream:
        slimstep.optim.stream(model, DEVICE, offload="disk" if stream == "disk" else None)
    else:
        model.to(DEVICE)
    if optimizer == "torch.optim.AdamW":
        return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    return getattr(slimstep.optim, optimizer)(model.parameters(), 1e-5, **options)


def live_bytes():
    gc.collect()
    return second_device.counts().live


def train(model, optimizer, micro_batches):
    """Take a step on the first micro-batch of tokens, and accumulate the others' gradients.

    Returns bytes of the device. "step" is the peak of clipping and the optimizer's step, "passes"
    that of the forward and backward passes after it, and "kept" what is there at the end.
    """

    def backward(tokens):
        tokens = tokens.to(DEVICE)
        (loss := model(input_ids=tokens, labels=tokens, use_cache=False).loss).backward()
        assert loss.isfinite()

    counts = second_device.counts()
    model.train()
    with gpu_kernels():
        backward(micro_batches[0])
        second_device.reset_counts()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step = counts.peak
        second_device.reset_counts()
        for tokens in micro_batches[1:]:
            backward(tokens)
    return {"kept": counts.live, "passes": counts.peak, "step": step}
