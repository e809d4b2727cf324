"""The Triton generator: when it is chosen, and what its compilers make of it."""

import ast
import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import slimstep as ss
from slimstep.backends import DeviceId, Unavailable, registry
from slimstep.backends import torch as torch_backend
from slimstep.backends.gpu import triton as generator
from slimstep.backends.gpu.cuda import torch_device
from slimstep.backends.gpu.triton.target import GPU_TILES, Target
from slimstep.cli import main
from slimstep.cli.kernel import default_step_kernel
from slimstep.core.gradients.transforms import scale_kernel
from slimstep.core.rules import ADAMW
from slimstep.core.runtime import device

pytestmark = [pytest.mark.slow, pytest.mark.dev_libraries]
KERNEL = default_step_kernel(ADAMW, "int8", "float32")


def test_it_imports_only_what_any_plugin_may():
    public = {"slimstep.backends", "slimstep.backends.gpu.codegen"}
    used = set()
    for path in Path(generator.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert not any(it.name.startswith("slimstep") for it in node.names), path
            elif isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(name, generator.__name__)
                if module.startswith("slimstep") and not module.startswith(generator.__name__):
                    used.add(module)
                    offered = importlib.import_module(module).__all__ if module in public else []
                    assert {it.name for it in node.names} <= set(offered), (path, module)
    assert used == public


@pytest.fixture
def launchers(monkeypatch):
    """Triton's launcher is a string, on machines whose GPUs have no float64."""
    monkeypatch.setattr(generator, "triton_launcher", lambda *args: f"Triton {args[2]}")
    monkeypatch.setattr(torch_backend, "_has_float64", lambda device: device.kind != "xpu")
    return lambda kind: registry.by_name("torch").launcher(KERNEL, DeviceId(kind))


def test_it_is_the_default_on_rocm_and_xpu_and_the_second_choice_on_cuda(launchers, monkeypatch):
    def fail(kernel, device):
        raise Unavailable("in a trial run, it differed")

    monkeypatch.setattr(torch_device, "launcher", lambda kernel, device: "our own")
    assert (launchers("cuda"), launchers("xpu")) == ("our own", "Triton False")
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "hip", "6.4")
        assert launchers("cuda") == "Triton True"
    monkeypatch.setattr(torch_device, "launcher", fail)
    assert launchers("cuda") == "Triton True"


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(generator, "is_interpreted", generator.is_interpreted.__wrapped__)
    monkeypatch.setattr(device, "_devices", {})


def test_without_triton_one_warning_names_it(without_triton):
    optimizer, param = ss.SGD(lr=1.0, max_grad_norm=5.0, backend="triton"), torch.zeros(4)
    with pytest.warns(ss.SlimstepWarning, match="portable path.*Triton.*did not import") as caught:
        optimizer.step(param, torch.ones(4)), optimizer.step(param, torch.ones(4))
    assert len(caught) == 1 and param.tolist() == [-2] * 4 and not optimizer.last_step.fused


def test_devices_names_rocm_and_xpu(without_triton, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch_backend, "_has_float64", lambda device: True)
    for module in (torch.cuda, torch.xpu):
        monkeypatch.setattr(module, "device_count", lambda: 1)
    assert main(["devices"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for name in ("cuda:0 (ROCm)", "xpu:0", "| triton"):
        assert any(name in line and "Triton" in line for line in lines), name


def test_cpu_tensors_need_the_interpreter():
    with pytest.raises(Unavailable, match="TRITON_INTERPRET=1"):
        generator.triton_launcher(scale_kernel("float32"), DeviceId("cpu"), True)
    with pytest.raises(TypeError, match="'triton' does not take a numpy"):
        ss.SGD(backend="triton").step(np.ones(1), np.ones(1))


def test_a_launch_refuses_to_be_captured(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    launching = Target(torch.device("cuda", 0), "float64", GPU_TILES).launching()
    with pytest.raises(RuntimeError, match="cannot be captured"), launching:
        pass


@pytest.fixture
def report(root, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    monkeypatch.syspath_prepend(root / "benchmarks")
    return importlib.import_module("triton_report")


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942", "gfx1100"])
def test_adamw_compiles_once_and_without_spills(report, architecture):
    """What the probe has tried must be the code that runs, for any number of tensors."""
    launcher = report.gpu_launcher(KERNEL)
    first, *others = (report.launch(launcher, architecture, count) for count in (3, 1, 16, 500))
    assert len(first) == 3 and all(binary.startswith(b"\x7fELF") for binary in first)
    assert others == [first] * 3
    registers, spilled = report.usage(report.compiled_blocks(launcher, architecture))
    assert registers > 0 and spilled == 0
    if architecture == "sm_90":
        assert report.instructions_per_element(launcher) <= 1.3 * report.cuda_instructions(KERNEL)


def test_a_device_without_float64_is_given_none(report):
    from slimstep.backends.gpu.triton.library import add_parts

    add_parts.device_caches.pop("gfx1100", None)
    launcher = report.gpu_launcher(default_step_kernel(ADAMW, "fp32", "float32"), "float32")
    report.launch(launcher, "gfx1100")
    for function in (launcher.module.prepare, launcher.module.run_blocks, add_parts):
        (compiled,) = function.device_caches["gfx1100"][0].values()
        assert "f32" in compiled.asm["ttir"] and "f64>" not in compiled.asm["ttir"]
        assert ": f64" not in compiled.asm["ttir"] and "_f64" not in compiled.asm["amdgcn"]


def test_kernels_run_in_the_interpreter(python, root):
    """It needs a process of its own, as Triton reads the variable when it is imported."""
    options = ["-q", "-c", root / "conformance" / "suite.ini", "--noconftest"]
    options += ["--disable-plugin-autoload", "-p", "no:cacheprovider"]
    tests = Path(__file__).with_name("interpreted_triton.py")
    output = python("-m", "pytest", *options, tests, TRITON_INTERPRET="1")
    assert "passed" in output and "skipped" not in output
