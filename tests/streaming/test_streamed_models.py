"""Real models train and generate alike, whether they are streamed or resident on the device."""

import functools

import pytest
import streamed_models as models
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from second_device import DEVICE
from streamed_models import TOKENS, Stack, assert_trains_alike, pair

import slimstep.optim as so

pytestmark = pytest.mark.second_device
REAL = ["llama", "gpt2", "t5", "mixtral", "albert", "lora", "unet", "dit"]


@pytest.mark.parametrize("name", REAL)
def test_a_real_model_trains_alike(name, monkeypatch):
    histc = torch.histc  # A GPU's takes integers, and the CPU's kernel does not.
    monkeypatch.setattr(torch, "histc", lambda it, **options: histc(it.float(), **options))
    assert_trains_alike(*pair(getattr(models, name)), micro_batches=1 if name == "unet" else 2)


@pytest.mark.parametrize(
    ("name", "reentrant"), [("llama", False), ("llama", True), ("t5", False), ("lora", True)]
)
def test_with_the_checkpoints_of_transformers(name, reentrant):
    both = pair(getattr(models, name))
    for model in both:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(*both)


@pytest.mark.parametrize("name", ["unet", "dit"])
def test_with_the_checkpoints_of_diffusers(name):
    both = pair(getattr(models, name))
    for model in both:
        model.enable_gradient_checkpointing()
    assert_trains_alike(*both)


ORDERS = st.lists(st.integers(0, 5), min_size=1, max_size=5)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    orders=st.tuples(ORDERS, ORDERS),
    reentrant=st.sampled_from([None, False, True]),
    frozen=st.sets(st.integers(1, 36)),
    budget=st.sampled_from([None, 55_000, 1e6]),
)
@example(orders=([3, 0, 0, 1, 3, 4], [4, 3]), reentrant=False, frozen=set(), budget=55_000)
def test_layers_in_any_order_with_buffers_that_change(orders, reentrant, frozen, budget):
    """A layer may run twice or never, and the order changes after it has been learnt."""
    both = pair(lambda: Stack(reentrant=reentrant), budget=budget)
    for order in orders:
        for model in both:
            model.order = order
            for index, param in enumerate(model.parameters()):
                param.requires_grad_(index not in frozen)
        assert_trains_alike(*both)
    assert both[1].layers[orders[0][0]].norm.num_batches_tracked >= 2


@pytest.mark.parametrize("name", ["llama", "gpt2", "lora"])
def test_under_autocast(name):
    context = functools.partial(torch.autocast, DEVICE, torch.bfloat16)
    assert_trains_alike(*pair(getattr(models, name)), context=context)


@pytest.mark.parametrize(
    ("how", "when"), [("method", "after"), ("wrapper", "before"), ("wrapper", "after")]
)
def test_each_block_compiled(how, when):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile_blocks(model):
        for index, layer in enumerate(model.layers):
            if how == "method":
                layer.compile(backend=backend, fullgraph=True)
            else:
                model.layers[index] = torch.compile(layer, backend=backend)

    torch.compiler.reset()
    torch.manual_seed(0)
    resident, streamed = Stack(depth=3), Stack(depth=3)
    streamed.load_state_dict(resident.state_dict())
    if when == "before":
        compile_blocks(streamed)
    so.stream(streamed, DEVICE)
    if when == "after":
        compile_blocks(streamed)
    assert models.train(streamed) == pytest.approx(models.train(resident.to(DEVICE)), rel=1e-5)
    assert len(graphs) == 1, "one graph serves every block and every step"


def test_a_compiled_part_of_a_block_that_checkpoints_itself():
    torch.compiler.reset()
    both = pair(models.llama)
    for model in both:
        model.gradient_checkpointing_enable()
    for layer in both[1].model.layers:
        layer.mlp.compile(backend="aot_eager", fullgraph=True)
    assert_trains_alike(*both)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("llama", torch.inference_mode), ("t5", torch.no_grad), ("lora", torch.no_grad)],
)
def test_generate_and_then_training(name, mode):
    both = pair(getattr(models, name))
    with mode():
        tokens = TOKENS.to(both[1].device)
        expected, actual = (it.eval().generate(input_ids=tokens, max_new_tokens=3) for it in both)
    assert actual.tolist() == expected.tolist()
    assert_trains_alike(*(it.train() for it in both))
