"""A streamed model as an object: its blocks, `to`, copies, files, and weights on a disk."""

import copy
import functools
import hashlib
import inspect
import io

import pytest
import streamed_models as models
import torch
import transformers
from second_device import DEVICE
from streamed_models import TOKENS, Stack, assert_same_state, assert_trains_alike, loss_of, pair
from torch import nn

import slimstep.optim as so
from slimstep.optim.streaming import streaming_of
from slimstep.optim.streaming.blocks import find_layers

on_device = pytest.mark.second_device


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (models.gpt2, "transformer.h.0 transformer.h.1 transformer.h.2"),
        (models.t5, "encoder.block.0 encoder.block.1 decoder.block.0 decoder.block.1"),
        (lambda: Stack(depth=2), "layers.0 layers.1"),
        (mlp, "0 2"),
        (lambda: nn.Sequential(mlp(), mlp(), mlp()), "0 1 2"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.Sequential(mlp(), mlp())), "0 1.0 1.1"),
        (lambda: nn.Linear(4, 4), ""),
    ],
)
def test_the_layers_that_are_found(make, expected):
    with torch.device("meta"):
        model = make()
    names = {module: name for name, module in model.named_modules()}
    assert [names[it] for it in find_layers(model)] == expected.split()


@on_device
def test_blocks_overrides_them():
    resident, streamed = pair(Stack)
    streaming_of(streamed).remove()
    so.stream(streamed, DEVICE, blocks=(it.up for it in streamed.layers))
    assert_trains_alike(resident, streamed)


@on_device
def test_to_leaves_the_parameters_on_the_host():
    resident, streamed = pair(models.llama)
    loss_of(streamed).backward()
    params = list(streamed.parameters())
    addresses = [it.data_ptr() for it in params]
    for module in streamed, nn.Sequential(streamed), streamed.lm_head:
        assert module.to(DEVICE) is module
    streamed.cpu().to(DEVICE)
    assert [it.data_ptr() for it in streamed.parameters()] == addresses
    assert all(it.grad.is_cpu for it in params)
    assert streamed.device == streamed.model.device == resident.device
    streamed.zero_grad()
    assert_trains_alike(resident, streamed)


@on_device
@pytest.mark.parametrize("offload", [None, "disk"])
def test_to_still_converts_them(offload):
    so.stream(model := nn.Sequential(nn.Conv2d(2, 3, 2)), DEVICE, offload=offload)
    model.to(DEVICE, torch.float64, memory_format=torch.channels_last)
    weight = model[0].weight
    assert weight.is_cpu and weight.dtype == torch.float64 and weight.stride(1) == 1
    assert model.to(DEVICE)[0].weight.stride(1) == 1
    assert weight.untyped_storage().resizable() == (offload is None)
    assert model(torch.ones(1, 2, 2, 2, dtype=torch.float64, device=DEVICE)).isfinite().all()


@on_device
def test_a_model_that_is_on_the_device_leaves_it():
    resident, _ = pair(Stack)
    so.stream(streamed := copy.deepcopy(resident), DEVICE)
    assert_trains_alike(resident, streamed)


@on_device
def test_its_parts_can_be_called_and_outlive_it():
    resident, streamed = pair(models.llama)
    tokens = TOKENS.to(DEVICE)
    for call in (
        lambda it: it.eval().forward(tokens).logits,
        lambda it: it.lm_head(it.model.layers[1].mlp(it.get_input_embeddings()(tokens))),
    ):
        torch.testing.assert_close(call(streamed), call(resident))
    backbone = streamed.model
    del streamed
    torch.testing.assert_close(backbone(tokens)[0], resident.model(tokens)[0])


@on_device
def test_it_follows_peft_and_a_larger_vocabulary():
    import peft

    both = []
    for model in pair(models.llama):
        torch.manual_seed(0)
        model.resize_token_embeddings(101, mean_resizing=False)
        both.append(peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)))
    both[0].load_state_dict(both[1].to(DEVICE).state_dict())
    assert_trains_alike(*both)
    merged = [it.merge_and_unload().eval() for it in both]
    torch.testing.assert_close(*map(loss_of, merged))


@on_device
def test_functional_call_and_weight_norm():
    def make():
        model = Stack(depth=2)
        nn.utils.parametrizations.weight_norm(model.layers[0].up)
        return model

    resident, streamed = pair(make)
    assert_trains_alike(resident, streamed)
    assert streaming_of(copy.deepcopy(streamed)) is None
    doubled = {name: it.detach() * 2 for name, it in resident.named_parameters()}
    expected = torch.func.functional_call(resident, doubled, TOKENS.to(DEVICE))
    for weights in doubled, {name: it.cpu() for name, it in doubled.items()}:
        actual = torch.func.functional_call(streamed, weights, TOKENS.to(DEVICE))
        torch.testing.assert_close(actual, expected)


@on_device
def test_files_and_copies_are_of_an_ordinary_model(tmp_path):
    resident, streamed = pair(models.gpt2, offload="disk")
    assert_trains_alike(resident, streamed)
    assert inspect.signature(streamed.forward) == inspect.signature(resident.forward)
    streamed.save_pretrained(tmp_path)
    torch.save(streamed, file := io.BytesIO())
    file.seek(0)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    for other in loaded, torch.load(file, weights_only=False), copy.deepcopy(streamed):
        assert [type(it) for it in other.modules()] == [type(it) for it in resident.modules()]
        assert_same_state(other, streamed, rtol=0, atol=0)


def mapped_files(model):
    """The file that each parameter lies in, or "" for ordinary memory."""
    import psutil

    spans = [(it.addr.split("-"), it.path) for it in psutil.Process().memory_maps(grouped=False)]
    return {
        path if path.startswith("/") else ""
        for (start, stop), path in spans
        for param in model.parameters()
        if int(start, 16) <= param.data_ptr() < int(stop, 16)
    }


@pytest.mark.skipif("sys.platform != 'linux'")
@pytest.mark.parametrize("autocast", [False, True])
def test_a_model_goes_from_its_safetensors_to_a_scratch_file_and_trains_there(tmp_path, autocast):
    (scratch := tmp_path / "scratch").mkdir()
    (plain := models.llama()).save_pretrained(tmp_path)
    saved = tmp_path / "model.safetensors"
    digest = hashlib.sha256(saved.read_bytes()).digest()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    assert mapped_files(model) == {str(saved)}

    context = functools.partial(torch.autocast, "cpu", enabled=autocast)
    with so.stream(model, "cpu", offload="disk", offload_dir=scratch):
        for it, place in (plain, {}), (model, {"offload": "disk", "offload_dir": scratch}):
            optimizer = so.AdamW4bit(it.parameters(), gradients="int8", min_size=1024, **place)
            models.train(it, optimizer, "cpu", context)
        assert all(it.startswith(str(scratch)) for it in mapped_files(model))
    assert mapped_files(model) == {""} and not list(scratch.iterdir())
    assert_same_state(model, plain, rtol=0, atol=0)
    assert hashlib.sha256(saved.read_bytes()).digest() == digest
