"""What users of `slimstep.optim` do with a model on a CUDA device."""

import copy
import importlib
import io

import pytest

import slimstep as ss

pytestmark = pytest.mark.torch


@pytest.fixture
def torch():
    return importlib.import_module("torch")


@pytest.fixture
def models(gpu, torch):
    return Models(torch, gpu.subject)


class Models:
    """Makes equal small models on the device under test, and trains them on one batch."""

    def __init__(self, torch, subject):
        self._torch, self._backend = torch, subject.name
        self.device = subject.put([0.0]).device

    def new(self, dtype=None):
        nn = self._torch.nn
        self._torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 67), nn.GELU(), nn.Linear(67, 64))
        return model.to(self.device, dtype)

    def optimizer(self, model, kind="AdamW8bit", **options):
        make = getattr(importlib.import_module("slimstep.optim"), kind)
        return make(model.parameters(), backend=self._backend, **options)

    def batch(self, dtype=None, device=None):
        generator = self._torch.Generator().manual_seed(1)
        return self._torch.randn(32, 64, generator=generator).to(device or self.device, dtype)

    def train(self, model, optimizer, steps=3, device=None):
        """Returns the last loss."""
        batch = self.batch(next(model.parameters()).dtype, device)
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
        return loss.item()


def loss_of(model, batch):
    return (model(batch) - batch).square().mean()


def gap(first, second):
    pairs = zip(first.parameters(), second.parameters())
    return max((a.cpu().float() - b.cpu().float()).abs().max().item() for a, b in pairs)


def test_float32_state_follows_torch(models, torch):
    ours, theirs = models.new(), models.new()
    optimizer = models.optimizer(ours, "AdamW", eps=1e-4)
    models.train(ours, optimizer, 10)
    models.train(theirs, torch.optim.AdamW(theirs.parameters(), eps=1e-4), 10)
    assert optimizer.last_step.fused and gap(ours, theirs) < 1e-5


def test_torchs_grad_scaler_skips_and_then_steps(models, torch):
    model, batch, kind = models.new(), models.batch(), models.device.type
    optimizer, scaler = models.optimizer(model), torch.amp.GradScaler(kind, init_scale=2.0**30)
    before = loss_of(model, batch).item()
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast(kind, torch.float16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()
    assert 0 < optimizer.step_count < 20 and loss.item() < before


@pytest.mark.hardware
def test_a_whole_training_step_replays(gpu, models, torch):
    gpu.need_graphs()
    runs, batch = [], models.batch()
    for capturable in (True, False):
        runs.append(model := models.new())
        lr = torch.tensor(1e-3, device=models.device)
        optimizer = models.optimizer(model, "AdamW", lr=lr, eps=1e-4, capturable=capturable)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def step(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()

        gpu.synchronize()
        with gpu.side_stream():  # torch wants the warm-up there.
            step(), step(), step()
        gpu.synchronize()
        take_step = gpu.capture(step) if capturable else step
        for _ in range(10):
            take_step(), scheduler.step()
        assert optimizer.step_count == 13
    assert gap(*runs) < 1e-5


@pytest.mark.parametrize("way", ["torch.compile", "step_in_backward"])
def test_other_ways_to_step_give_the_same_bits(models, torch, way):
    model, reference = models.new(), models.new()
    optimizer = models.optimizer(model)
    if way == "torch.compile":
        optimizer.step = torch.compile(optimizer.step)
    else:
        optimizer.step_in_backward()
    models.train(model, optimizer), models.train(reference, models.optimizer(reference))
    assert gap(model, reference) == 0


def test_a_checkpoint_loaded_on_the_host_resumes_on_either_device(models, torch):
    model = models.new(torch.bfloat16)
    models.train(model, optimizer := models.optimizer(model))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = models.optimizer(twin := copy.deepcopy(model))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    models.train(model, optimizer), models.train(twin, resumed)
    assert gap(model, twin) == 0
    models.train(model, optimizer), models.train(twin.cpu(), resumed, device="cpu")
    assert gap(model, twin) < 0.01 and resumed.step_count == 9


@pytest.mark.hardware
def test_state_that_a_trainer_offloads_is_freed_and_comes_back(models, torch):
    model, reference = models.new(), models.new()
    optimizer, other = models.optimizer(model), models.optimizer(reference)
    models.train(model, optimizer), models.train(reference, other)
    allocated = [torch.cuda.memory_allocated()]
    for device in ("cpu", models.device):
        for state in optimizer.state.values():
            state.update({k: v.to(device) for k, v in state.items() if torch.is_tensor(v)})
        allocated.append(torch.cuda.memory_allocated())
    models.train(model, optimizer), models.train(reference, other)
    assert gap(model, reference) == 0 and allocated[0] - allocated[1] >= optimizer.memory_usage()


def test_a_checkpoint_of_bitsandbytes_resumes(models):
    model = models.new()
    theirs = pytest.importorskip("bitsandbytes").optim.AdamW8bit(model.parameters())
    before, optimizer = models.train(model, theirs, 10), models.optimizer(model)
    optimizer.load_state_dict(theirs.state_dict())
    assert models.train(model, optimizer) < before and optimizer.step_count == 13


def test_fsdp2_resumes_from_a_distributed_checkpoint(models, torch, tmp_path):
    from torch.distributed import checkpoint, device_mesh, fsdp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    backend = "cpu:gloo,cuda:nccl" if models.device.type == "cuda" else "gloo"
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        mesh = device_mesh.init_device_mesh(models.device.type, (1,))
        sharded, whole = fsdp.fully_shard(models.new(), mesh=mesh), models.new()
        optimizer, other = (models.optimizer(it, max_grad_norm=0.1) for it in (sharded, whole))
        models.train(sharded, optimizer), models.train(whole, other)
        saved = dict(zip(("model", "optimizer"), get_state_dict(sharded, optimizer)))
        checkpoint.save(saved, checkpoint_id=tmp_path / "checkpoint")
        optimizer = models.optimizer(sharded, max_grad_norm=0.1)
        optimizer.zero_grad()
        loaded = dict(zip(("model", "optimizer"), get_state_dict(sharded, optimizer)))
        checkpoint.load(loaded, checkpoint_id=tmp_path / "checkpoint")
        states = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
        set_state_dict(sharded, optimizer, **states)
        expected = models.train(whole, other)
        assert models.train(sharded, optimizer) == pytest.approx(expected, rel=1e-3)
        assert optimizer.step_count == 6
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.hardware
def test_replicas_on_the_host_and_the_device_stay_equal(models, torch):
    replicas = [torch.zeros(8192, device=device) for device in (models.device, "cpu")]
    gradients = ss.MultiGradients()
    for replica, value in zip(replicas, (1.0, 3.0)):
        gradients.add({"w": torch.full_like(replica, value)})
    ss.SGD(lr=1.0).step_multi([{"w": replica} for replica in replicas], gradients)
    assert [replica.unique().tolist() for replica in replicas] == [[-4.0], [-4.0]]


def test_channels_last_weights_stay_fused_and_never_wait(gpu, models, torch):
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        results.append(model := torch.nn.Conv2d(24, 24, 3).to(models.device, memory_format=layout))
        optimizer = models.optimizer(model, max_grad_norm=1.0)
        for param in model.parameters():
            param.grad = param.detach().clone()
        optimizer.step(), optimizer.step()
        with gpu.no_waiting():
            optimizer.step()
        assert optimizer.last_step.fused
    assert gap(*results) < 1e-6
