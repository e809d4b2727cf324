"""Real models train and generate alike, whether they are streamed or resident on the device."""

import functools

import pytest
import streamed_models as models
import torch
from second_device import DEVICE
from streamed_models import TOKENS, Stack, assert_trains_alike, pair

pytestmark = pytest.mark.second_device
REAL = ["llama", "gpt2", "t5", "mixtral", "albert", "lora", "unet", "dit"]


@pytest.mark.parametrize("name", REAL)
def test_a_real_model_trains_alike(name, monkeypatch):
    histc = torch.histc  # A GPU's takes integers, and the CPU's kernel does not.
    monkeypatch.setattr(torch, "histc", lambda it, **options: histc(it.float(), **options))
    assert_trains_alike(*pair(getattr(models, name)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "t5", "lora"])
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


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_layers_that_run_twice_or_never_and_buffers_that_change(reentrant):
    resident, streamed = pair(lambda: Stack(order=[3, 0, 0, 1, 3, 4], reentrant=reentrant))
    assert_trains_alike(resident, streamed)
    assert streamed.layers[0].norm.num_batches_tracked >= 8


@pytest.mark.parametrize("name", ["llama", "gpt2", "lora"])
def test_under_autocast(name):
    context = functools.partial(torch.autocast, DEVICE, torch.bfloat16)
    assert_trains_alike(*pair(getattr(models, name)), context=context)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("how", ["method", "wrapper"])
def test_each_block_compiled(how, when):
    import slimstep.optim as so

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


@pytest.mark.parametrize("name", ["llama", "t5", "lora"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_generate_and_then_training(name, mode):
    both = pair(getattr(models, name))
    with mode():
        tokens = TOKENS.to(both[1].device)
        expected, actual = (it.eval().generate(input_ids=tokens, max_new_tokens=3) for it in both)
    assert actual.tolist() == expected.tolist()
    assert_trains_alike(*(it.train() for it in both))
