"""`configure` on Hugging Face's trainers, against the same trainers with torch's optimizers."""

import math
import types
from contextlib import nullcontext

import pytest
import torch
import transformers
from functorch.compile import make_boxed_func, nop
from torch._dynamo.backends.common import aot_autograd
from trainers import (
    ARGUMENTS,
    DATA,
    ROWS,
    SAVING,
    assert_same_run,
    llama,
    logged,
    make_trainer,
    tokenizer,
    train,
    weights,
)
from transformers.trainer_jit_checkpoint import CheckpointManager

import slimstep
import slimstep.optim as slim
from slimstep.integrations.transformers import configure

pytestmark = pytest.mark.slow
STORES = pytest.mark.parametrize("gradients", [None, "fp32"])
ADAMS = dict.fromkeys(["adam_beta1", "adam_beta2", "adam_epsilon"])


@pytest.fixture
def make(tmp_path):
    return lambda *args, **arguments: make_trainer(tmp_path, *args, **arguments)


def on(event, function):
    """A callback that calls `function(args, state, control, **objects)` at this event."""
    return type("Probe", (transformers.TrainerCallback,), {event: staticmethod(function)})()


def optimizer_of(trainer):
    return trainer.optimizer.optimizer


@STORES
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"max_grad_norm": 0},
        {"gradient_accumulation_steps": 1, "lr_scheduler_type": "cosine"},
        {"gradient_accumulation_steps": 5, "per_device_train_batch_size": 8},  # Uneven epochs.
        pytest.param({"activation_checkpointing": True}, marks=pytest.mark.dev_libraries),
        {"bf16": True},
    ],
    ids=str,
)
def test_it_trains_as_adamw_torch(make, arguments, gradients):
    trainer = train(make(**arguments), "AdamW", gradients=gradients)
    assert type(optimizer_of(trainer)) is slim.AdamW and optimizer_of(trainer).step_count == 4
    assert_same_run(trainer, train(make(**arguments)), 5e-3 if "bf16" in arguments else 1e-4)


@STORES
def test_callbacks_see_the_gradients_and_arguments_of_a_plain_trainer(make, gradients):
    def pre_step(args, *_, model, **__):
        grads = [it.grad for it in model.parameters() if it.requires_grad]
        assert all((type(it) is torch.Tensor) == (gradients is None) for it in grads)
        seen.append((float(torch.nn.utils.get_total_norm(grads)), args.max_grad_norm))

    seen, callbacks = [], [on("on_pre_optimizer_step", pre_step)]
    trainer = train(make(given={"callbacks": callbacks}), "AdamW", gradients=gradients)
    assert seen == [(pytest.approx(0.5, rel=1e-4), 0.5)] * 4 and min(logged(trainer)) > 0.5


@STORES
def test_a_step_with_a_non_finite_gradient_is_skipped(make, gradients):
    model, factors = llama(), iter([1, 1, math.nan, 1, 1, 1, 1, 1])
    model.model.norm.weight.register_hook(lambda grad: grad * next(factors))
    with pytest.warns(slimstep.SlimstepWarning, match="skipped"):
        trainer = train(make(model), "AdamW", gradients=gradients)
    assert optimizer_of(trainer).step_count == 3 and weights(model).isfinite().all()


def test_stepping_in_backward_trains_as_adamw_torch(make):
    def run(cls):
        model = llama()
        optimizer = cls([it for it in model.parameters() if it.requires_grad], lr=1e-2, eps=1e-3)
        if cls is slim.AdamW:
            optimizer.step_in_backward()
        given = {"optimizers": (optimizer, None)}
        return train(make(model, given=given, max_grad_norm=0, gradient_accumulation_steps=1))

    assert_same_run(run(slim.AdamW), run(torch.optim.AdamW))


@STORES
def test_a_callback_may_change_the_limit(make, gradients):
    def run(*name, **options):
        def halve(args, *_, **__):
            args.max_grad_norm /= 2

        return train(make(given={"callbacks": [on("on_step_end", halve)]}), *name, **options)

    assert_same_run(run("AdamW", gradients=gradients), run())


@STORES
def test_fp16_unscales_and_skips_as_with_torch(make, gradients):
    def run(*name, **options):
        trainer = make(fp16=True, max_steps=6)
        # Accelerate sets these itself only for a GPU. The first scale overflows.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**22, backoff_factor=2.0**-12)
        trainer.accelerator.native_amp = True
        return train(trainer, *name, **options)

    trainer, reference = run("AdamW", gradients=gradients), run()
    assert optimizer_of(trainer).step_count == 5
    for it in (trainer, reference):
        assert not math.isfinite(it.state.log_history[0]["grad_norm"])
        it.state.log_history[0]["grad_norm"] = math.nan
    assert_same_run(trainer, reference, 2e-3)
    assert logged(trainer, "learning_rate") == logged(reference, "learning_rate")


def test_parameters_have_their_names(make):
    def choose(name, _):
        return "fp32" if "embed_tokens" in name else "int8"

    trainer = train(make(max_steps=1), "AdamW", state=choose)
    optimizer, model = optimizer_of(trainer), trainer.model
    formats = {
        name: optimizer.state.get(it, {}).get("format") for name, it in model.named_parameters()
    }
    assert formats["model.embed_tokens.weight"] == "fp32"
    assert formats["model.layers.0.mlp.up_proj.weight"] == "int8"
    assert formats["model.layers.0.self_attn.k_proj.weight"] is None
    assert optimizer.moments("model.norm.weight")["v"].shape == (64,)


@pytest.mark.parametrize("options", [{}, {"gradients": "int8", "offload": "disk"}], ids=str)
def test_it_resumes_to_the_bit(make, tmp_path, options):
    whole = train(make(**SAVING), "AdamW8bit", **options)
    folder = tmp_path / "checkpoint-2"
    args = torch.load(folder / "training_args.bin", weights_only=False)
    assert type(args) is transformers.TrainingArguments and args.max_grad_norm == 0.5
    resumed = train(make(given={"args": args}), "AdamW8bit", folder, **options)
    assert_same_run(resumed, whole, 0)
    assert optimizer_of(resumed).memory_savings_vs_fp32() > 0.5


def test_offload_moves_the_state_and_the_store_and_changes_no_bit(make):
    def run(**options):
        def estimate(*_, optimizer, **__):
            estimates.append(optimizer.optimizer.estimate_memory())

        trainer = make(given={"callbacks": [on("on_epoch_begin", estimate)]})
        return train(trainer, "AdamW8bit", gradients="int8", **options)

    estimates = []
    assert_same_run(run(offload="cpu"), plain := run(), 0)
    offloaded, kept = estimates
    assert offloaded.gradients == offloaded.state == kept.offloaded == 0
    assert offloaded.offloaded >= kept.gradients + kept.state
    assert_same_run(plain, train(make()), 0.1)


@pytest.mark.parametrize(
    ("optim", "name", "error"),
    [
        ("adamw_torch", "AdamW", 1e-4),
        ("adamw_torch_fused", "AdamW8bit", 0.03),
        pytest.param("adamw_8bit", "AdamW8bit", 0.05, marks=pytest.mark.dev_libraries),
    ],
)
def test_it_resumes_another_optimizers_checkpoint(make, tmp_path, optim, name, error):
    theirs, folder = train(make(optim=optim, **SAVING)), tmp_path / "checkpoint-2"
    args = torch.load(folder / "training_args.bin", weights_only=False)
    ours = train(make(given={"args": args}), name, folder)
    assert type(optimizer_of(ours)) is getattr(slim, name) and optimizer_of(ours).step_count == 4
    start = weights(transformers.LlamaForCausalLM.from_pretrained(folder))
    assert_same_run(ours, theirs, error, start)


@pytest.mark.dev_libraries
@STORES
def test_lora_in_sft_trainer_trains_as_with_torch_and_resumes(tmp_path, gradients):
    import datasets
    import peft
    import trl

    def make():
        lora = peft.LoraConfig(target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")
        return trl.SFTTrainer(
            peft.get_peft_model(llama(), lora),
            trl.SFTConfig(
                str(tmp_path), bf16=False, **ARGUMENTS | SAVING | {"max_grad_norm": 0.01}
            ),
            train_dataset=datasets.Dataset.from_dict({"input_ids": ROWS.tolist()}),
            processing_class=tokenizer(),
        )

    start = weights((reference := make()).model)
    train(reference)
    whole = train(make(), "AdamW", gradients=gradients)
    assert_same_run(whole, reference, start=start)
    assert_same_run(
        train(make(), "AdamW", tmp_path / "checkpoint-2", gradients=gradients), whole, 0, start
    )
    names = [it["param_names"] for it in optimizer_of(whole).param_groups]
    assert len(names[0]) == 4 and all("lora_" in it for it in names[0]) and names[1] == []


@STORES
@pytest.mark.parametrize(
    "given", [{}, {"model_init": lambda: llama()}], ids=["model", "model_init"]
)
def test_training_twice(make, given, gradients):
    def run(*name, **options):
        trainer = train(make(given=given, max_steps=2), *name, **options)
        trainer.args.learning_rate = 0.03  # As a search for hyperparameters does.
        return train(trainer)

    trainer = run("AdamW", gradients=gradients)
    assert_same_run(trainer, run())
    trainer.model(**{name: it[None] for name, it in DATA[0].items()}).loss.backward()
    assert type(trainer.model.lm_head.weight.grad) is torch.Tensor


def failing(error, call):
    """A model whose backward raises once, in this call, after most gradients have been made."""
    model, calls = llama(), iter(range(1, 1000))

    def fail(_):
        if next(calls) == call:
            raise error

    model.lm_head.weight.register_hook(fail)
    return model


@STORES
def test_auto_find_batch_size_starts_afresh(make, gradients):
    def run(*name, **options):
        model = failing(RuntimeError("CUDA out of memory."), 2)
        trainer = make(model, auto_find_batch_size=True, per_device_train_batch_size=4)
        return train(trainer, *name, **options)

    trainer = run("AdamW", gradients=gradients)
    assert trainer.state.train_batch_size < 4 and trainer.args.max_grad_norm == 0.5
    assert_same_run(trainer, run())


def everything_that_a_run_may_change(trainer):
    modules, params = trainer.model.modules(), trainer.model.parameters()
    return (
        [
            len(hooks)
            for it in modules
            for name, hooks in vars(it).items()
            if name.endswith("hooks")
        ],
        [len(it._post_accumulate_grad_hooks or ()) for it in params],
        list(trainer.callback_handler.callbacks),
        (id(trainer.args), trainer.args.to_dict()),
    )


@pytest.mark.parametrize("name", ["AdamW", "ScheduleFreeAdamW"])
@pytest.mark.parametrize(
    "end", [None, KeyboardInterrupt, "on_train_begin", "on_pre_optimizer_step", "on_substep_end"]
)
def test_nothing_outlives_train_however_it_ends(make, name, end):
    def stop(args, state, control, **_):
        control.should_training_stop = True
        if end != "on_substep_end":
            raise ZeroDivisionError

    model = failing(end(), 4) if end is KeyboardInterrupt else llama()
    callbacks = [on(end, stop)] if isinstance(end, str) else []
    trainer = make(model, given={"callbacks": callbacks}, max_steps=2, max_grad_norm=None)
    configure(trainer, name, gradients="fp32", max_grad_norm=0.1)
    before = everything_that_a_run_may_change(trainer)
    raises = end not in (None, "on_substep_end")
    with pytest.raises((KeyboardInterrupt, ZeroDivisionError)) if raises else nullcontext():
        trainer.train()
    assert everything_that_a_run_may_change(trainer) == before
    assert all(it.grad is None for it in model.parameters())
    assert not optimizer_of(trainer).param_groups[0].get("train_mode")


@STORES
@pytest.mark.parametrize("same_trainer", [True, False])
def test_after_an_interrupt_any_trainer_trains_as_usual(make, gradients, same_trainer):
    trainer = make(failing(KeyboardInterrupt(), 2))
    with pytest.raises(KeyboardInterrupt):
        train(trainer, "AdamW", gradients=gradients)
    if same_trainer:
        transformers.set_seed(trainer.args.seed)
    else:
        trainer = make(trainer.model, given={"args": trainer.args})
    assert_same_run(train(trainer), train(make()))


def test_a_train_method_from_before_configure_is_refused(make):
    start = (trainer := make()).train
    configure(trainer, "AdamW", gradients="fp32")
    with pytest.raises(RuntimeError, match="before configure"):
        start()


class Block(torch.nn.Linear):
    def forward(self, x):  # Older torch compiles no `forward` of its own alone.
        return x @ self.weight + self.bias


class TwoBlocks(torch.nn.Module):
    """Small enough to compile quickly."""

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block(8, 8) for _ in range(2))

    def forward(self, input_ids, **_):
        hidden = input_ids.float()
        for block in self.blocks:
            hidden = block(hidden)
        return {"loss": hidden.square().mean()}


@pytest.mark.parametrize("how", ["argument", "wrapper", "in place", "each block"])
def test_a_compiled_model_frees_each_blocks_gradients_before_it_makes_the_next(
    make, monkeypatch, how
):
    def backward_compiler(graph, _):
        return make_boxed_func(lambda *inputs: (events.append("backward"), graph(*inputs))[1])

    model, events, arguments = TwoBlocks(), [], {"max_steps": 1, "gradient_accumulation_steps": 1}
    for block in model.blocks:
        block.weight.register_post_accumulate_grad_hook(lambda _: events.append("stored"))
    backend, compile = aot_autograd(fw_compiler=nop, bw_compiler=backward_compiler), torch.compile
    torch.compiler.reset()
    if how == "wrapper":
        model = torch.compile(model, backend=backend)
    elif how == "in place":
        model.compile(backend=backend)
    elif how == "each block":
        for block in model.blocks:
            block.compile(backend=backend, fullgraph=True)
    else:
        arguments["torch_compile_backend"] = "aot_eager"
        monkeypatch.setattr(torch, "compile", lambda it, **_: compile(it, backend=backend))
    train(make(model, remove_unused_columns=False, **arguments), "AdamW", gradients="fp32")
    assert events[-4:] == ["backward", "stored"] * 2


def test_configuring_again_replaces_the_first(make):
    configure(trainer := make(), "LAMB8bit", gradients="int8")
    assert_same_run(train(trainer, slim.AdamW), train(make()))


@pytest.mark.parametrize(
    ("name", "optim", "arguments"),
    [
        ("Adafactor", "adafactor", ADAMS),
        ("Adagrad", "adagrad", ADAMS),
        ("RMSprop", "rmsprop", ADAMS),
        ("SGD", "sgd", ADAMS),
        *(
            pytest.param(*it, marks=pytest.mark.dev_libraries)
            for it in (
                ("AdEMAMix", "ademamix", {}),
                ("Lion", "lion_32bit", {"adam_epsilon": None}),
                ("ScheduleFreeAdamW", "schedule_free_adamw", {"warmup_steps": 3}),
                ("ScheduleFreeAdamW", "schedule_free_adamw", {"warmup_steps": 0.5}),
            )
        ),
    ],
)
def test_a_name_means_what_trainers_own_does(make, name, optim, arguments):
    reference = train(make(optim=optim, **arguments))
    reference.optimizer.eval()
    assert_same_run(train(make(**arguments), name), reference, 1e-3)


def test_muon_adamw_picks_its_groups_and_resumes(make, tmp_path):
    options = {"gradients": "fp32", "overrides": {"*.o_proj.weight": "adamw"}, "muon": {"lr": 0.02}}
    whole = train(make(**SAVING), "MuonAdamW", **options)
    groups = [
        (it["rule"], it["initial_lr"], it["weight_decay"], it.get("eps"), len(it["params"]))
        for it in optimizer_of(whole).param_groups
    ]
    assert groups == [
        ("muon", 0.02, 0.5, 1e-7, 5),
        ("adamw", 0.01, 0.5, 1e-3, 2),
        ("adamw", 0.01, 0.0, 1e-3, 7),
    ]
    assert_same_run(
        train(make(**SAVING), "MuonAdamW", tmp_path / "checkpoint-2", **options), whole, 0
    )


@pytest.mark.dev_libraries
@pytest.mark.parametrize("loads_best", [False, True])
def test_schedule_free_saves_and_ends_with_its_averaged_weights(make, tmp_path, loads_best):
    def run(*name, optim=None, **options):
        arguments = {"lr_scheduler_type": "constant", "warmup_steps": 0, "max_steps": 5} | SAVING
        if loads_best:
            arguments |= {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
            arguments |= {"greater_is_better": True}  # So that the best is not the last.
        trainer = make(given={"eval_dataset": DATA[:2]}, optim=optim, **arguments)
        return train(trainer, *name, **options)

    def saved(step):
        return weights(
            transformers.LlamaForCausalLM.from_pretrained(tmp_path / f"checkpoint-{step}")
        )

    trainer = run("ScheduleFreeAdamW")
    trainer.evaluate()
    last = saved(trainer.state.best_global_step if loads_best else 5)
    assert torch.equal(weights(trainer.model), last)
    if loads_best:
        assert trainer.state.best_global_step < 5
    else:
        resumed = run("ScheduleFreeAdamW", tmp_path / "checkpoint-2")
        assert torch.equal(weights(resumed.model), last)
        reference = run(optim="schedule_free_adamw")
        reference.optimizer.eval()
        assert_same_run(resumed, reference)


@pytest.mark.dev_libraries
@pytest.mark.parametrize(
    ("event", "how"),
    [
        ("on_step_end", "should_save"),
        ("on_step_end", "save_model"),
        ("on_step_end", "save_pretrained"),
        ("on_substep_end", "save_model"),
        ("on_step_begin", "just in time"),
        ("on_pre_optimizer_step", "just in time"),
    ],
)
def test_schedule_free_saves_its_average_whoever_asks(make, tmp_path, event, how):
    def run(save, *name, **arguments):
        def at_step_three(args, state, control, **_):
            if state.global_step == 3:
                save(trainer, control)

        trainer = make(lr_scheduler_type="constant", warmup_steps=0, **arguments)
        if name:
            configure(trainer, *name)
        trainer.add_callback(on(event, at_step_three))
        return train(trainer)

    def note_average(trainer, _):
        trainer.optimizer.eval()
        averages.append(weights(trainer.model))
        trainer.optimizer.train()

    averages, folder = [], tmp_path / "checkpoint-3"
    reference = run(note_average, optim="schedule_free_adamw")
    reference.optimizer.eval()
    savers = {
        "should_save": lambda _, control: setattr(control, "should_save", True),
        "save_model": lambda trainer, _: trainer.save_model(folder),
        "save_pretrained": lambda trainer, _: trainer.model.save_pretrained(folder),
        "just in time": lambda trainer, _: CheckpointManager(trainer).execute_jit_checkpoint(),
    }
    assert_same_run(run(savers[how], "ScheduleFreeAdamW"), reference)
    saved, (expected,) = weights(transformers.LlamaForCausalLM.from_pretrained(folder)), averages
    assert (saved - expected).norm() < 1e-4 * (expected - weights(llama())).norm()


def built(trainer, name, **options):
    configure(trainer, name, **options)
    return trainer.create_optimizer()


@pytest.mark.parametrize("name", sorted({*slim.__all__} - {"Optimizer", "Streaming", "stream"}))
def test_every_class_gets_the_learning_rate_and_decay(make, name):
    model = llama()
    if name in ("Muon", "Muon8bit"):
        for param in model.parameters():
            param.requires_grad_(param.ndim == 2)
    optimizer = built(make(model, **ADAMS), name)
    assert type(optimizer) is getattr(slim, name)
    settings = {
        name: (group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for name in group["param_names"]
    }
    assert settings == {
        name: (1e-2, 0.5 if param.ndim == 2 else 0.0)
        for name, param in model.named_parameters()
        if param.requires_grad
    }


@pytest.mark.parametrize(
    ("name", "arguments", "options", "expected"),
    [
        ("AdEMAMix", {}, {}, {"betas": (0.8, 0.9, 0.9999), "eps": 1e-3}),
        ("AdEMAMix", {}, {"betas": (0.8, 0.9, 0.99)}, {"betas": (0.8, 0.9, 0.99)}),
        ("Lion", {"adam_epsilon": None}, {}, {"betas": (0.8, 0.9)}),
        ("LAMB", ADAMS, {}, {"betas": (0.9, 0.999), "eps": 1e-8}),
        ("Adafactor", ADAMS, {}, {"eps": (1e-30, 1e-3)}),
        ("Adafactor", ADAMS, {"scale_parameter": True}, {"scale_parameter": True}),
        ("Adagrad", ADAMS, {}, {"eps": 1e-10}),
        ("RMSprop", ADAMS, {"eps": 1e-5}, {"eps": 1e-5}),
        ("SGD", ADAMS | {"learning_rate": None}, {"lr": 0.3, "momentum": 0.9}, {"lr": 0.3, "momentum": 0.9}),
        ("AdamW", {"weight_decay": None}, {}, {"weight_decay": 0.0}),
    ],
)  # fmt: skip
def test_hyperparameters(make, name, arguments, options, expected):
    group = built(make(**arguments), name, **options).param_groups[0]
    assert {key: group[key] for key in expected} == expected


@pytest.mark.parametrize("limit", [None, 0.1])
def test_options_stand_in_for_arguments_at_their_defaults(make, limit):
    trainer = make(max_grad_norm=None, weight_decay=None)
    train(trainer, "AdamW", max_grad_norm=limit, weight_decay=0.5)
    assert_same_run(trainer, train(make(max_grad_norm=limit or 0)))


def assert_refused(trainer, message, name="AdamW8bit", error=ValueError, **options):
    before = trainer.optimizer_cls_and_kwargs, type(trainer)
    with pytest.raises(error, match=message):
        configure(trainer, name, **options)
    assert (trainer.optimizer_cls_and_kwargs, type(trainer)) == before


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({}, {"name": "adamw_8bit"}, "unknown optimizer 'adamw_8bit'.*AdamW8bit"),
        ({}, {"name": "Optimizer"}, "unknown optimizer"),
        ({}, {"name": torch.optim.AdamW}, "unknown optimizer"),
        ({}, {"name": slimstep.AdamW}, "slimstep.optim"),
        ({}, {"ofload": "cpu", "error": TypeError}, "ofload"),
        ({}, {"offload": "gpu"}, "offload"),
        ({}, {"gradients": "int4"}, "unknown format 'int4'"),
        ({}, {"gradients": "int8", "state": slimstep.Sparse()}, "Sparse"),
        ({}, {"lr": 0.1}, "lr=0.1 disagrees with .* learning_rate=0.01"),
        ({}, {"betas": (0.8, 0.99)}, "adam_beta2=0.9"),
        ({}, {"max_grad_norm": None}, "max_grad_norm=0.5"),
        ({}, {"name": "SGD"}, "SGD has no use for adam_beta1=0.8"),
        ({}, {"name": "Lion"}, "Lion has no use for adam_epsilon"),
        (ADAMS | {"adam_epsilon": 1e-6}, {"name": "Muon"}, "Muon has no use for adam_epsilon"),
        (ADAMS | {"adam_epsilon": 1e-6}, {"name": "Adafactor"}, "no use for adam_epsilon"),
        (ADAMS | {"adam_epsilon": 1e-6}, {"name": "RMSprop"}, "no use for adam_epsilon"),
        (ADAMS, {"name": "Muon"}, "expects a matrix"),
        ({"optim_args": "alpha=2"}, {}, "optim_args"),
        ({"optim_target_modules": "mlp"}, {}, "optim_target_modules"),
    ],
)
def test_bad_options_are_refused_at_once(make, arguments, options, message):
    assert_refused(make(**arguments), message, **options)


def test_axolotls_trainer_builds_the_optimizer_and_its_groups_are_refused(make):
    class Axolotl(transformers.Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = self.optimizer_cls_and_kwargs[0]()(self.model, self.args)

    assert_same_run(train(make(cls=Axolotl), "AdamW"), train(make()))
    (trainer := make(cls=Axolotl)).args.embedding_lr = 1e-6
    assert_refused(trainer, "embedding_lr=1e-06")


@pytest.mark.parametrize("old", [{"transformers": "4.57.1"}, {"accelerate": "1.10.1"}], ids=str)
def test_an_old_library_is_refused(make, monkeypatch, old):
    trainer, versions = make(), {"transformers": "5.3.0", "accelerate": "1.11.0"} | old
    monkeypatch.setattr("importlib.metadata.version", versions.get)
    assert_refused(trainer, f"{next(iter(old))}>=", error=ImportError)


def test_another_optimizer_is_refused(make):
    model = llama()
    optimizers = torch.optim.SGD(model.parameters()), None
    assert_refused(make(model, given={"optimizers": optimizers}), "already has an optimizer")
    given = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}
    assert_refused(make(given=given), "optimizer_cls_and_kwargs")
    assert_refused(
        trainer := train(make(max_steps=1)), "trainer.optimizer = trainer.lr_scheduler = None"
    )
    trainer.optimizer = trainer.lr_scheduler = None
    assert optimizer_of(train(trainer, "AdamW")).step_count == 1

    class Stubborn(transformers.Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    with pytest.raises(RuntimeError, match="did not build the AdamW"):
        train(make(cls=Stubborn), "AdamW")


@pytest.mark.parametrize("wrapper", ["DeepSpeed", "FSDP1"])
def test_on_flat_slices_what_needs_the_whole_is_refused(make, wrapper):
    """Neither starts on a CPU, so the trainer is only told that it has them."""
    trainer, config = make(**ADAMS), {}
    if wrapper == "FSDP1":
        trainer.is_fsdp_enabled = True
    else:
        trainer.is_deepspeed_enabled = True
        plugin = types.SimpleNamespace(deepspeed_config=config)
        state = types.SimpleNamespace(deepspeed_plugin=plugin)
        trainer.accelerator = types.SimpleNamespace(state=state)
    for name in "LAMB", "Adafactor", "MuonAdamW", "ScheduleFreeAdamW":
        assert_refused(trainer, f"{wrapper} .* {name}; use FSDP2", name)
    assert_refused(trainer, "cautious", cautious=True)
    for option in (
        {"gradients": "int8"},
        {"max_grad_norm": 0.5},
        {"nonfinite": "skip"},
        {"state": max},
    ):
        assert_refused(trainer, f"{wrapper} .* {next(iter(option))}=", **option)
    assert built(trainer, "AdamW8bit").max_grad_norm is None
    if wrapper == "DeepSpeed":
        trainer.optimizer, config["optimizer"] = None, {"type": "AdamW"}
        assert_refused(trainer, "config names an optimizer")
    else:
        trainer.optimizer, trainer.args.save_strategy = None, "steps"
        assert built(trainer, "AdamW8bit").max_grad_norm is None


@pytest.mark.dev_libraries  # torch 2.6 cannot run FSDP2 on a CPU.
def test_ddp_and_fsdp2_on_two_ranks(python, root):
    scenarios = [
        "ddp",
        "fsdp2",
        "fsdp2_evaluates_schedule_free",
        "fsdp2_resumes:SHARDED_STATE_DICT",
        "fsdp2_resumes:FULL_STATE_DICT",
        "fsdp2_resumes_from_torch:SHARDED_STATE_DICT",
        "fsdp2_resumes_from_torch:FULL_STATE_DICT",
    ]
    script = root / "tests" / "support" / "trainer_ranks.py"
    output = python(script, *scenarios, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    assert [output.count(f"passed {it}.") for it in scenarios] == [2] * len(scenarios)
