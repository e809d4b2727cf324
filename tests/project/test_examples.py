"""The examples, and every block of Python in the manual."""

import re
import socket
import sys
import types
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [*filter(python_in, PAGES)], ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks run in order, as one program, and assert what the page says."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    for block in python_in(page):
        exec(compile(block, str(page), "exec"), vars(module))


def losses(output):
    return [float(x) for x in re.findall(r"loss (\d+\.\d+)", output)]


def test_demo(python, tmp_path):
    (tmp_path / "text.txt").write_text("Größe zählt nicht.\r\n" * 50, "utf-8-sig")
    (tmp_path / "wide.txt").write_text("Größe" * 50, "utf-16")
    output = python(EXAMPLES / "demo.py", "text.txt", "--steps=100", "--width=256")
    (full, full_bytes), (slim, slim_bytes) = re.findall(
        r"^\w+ +(\d\.\d+) +([\d,]+)", output, re.MULTILINE
    )
    assert float(full) < 0.1 and float(slim) < 0.1
    assert (full_bytes, slim_bytes) == ("1,900,544", "486,272")
    assert "cannot read absent.txt" in python(EXAMPLES / "demo.py", "absent.txt", status=1)
    assert "save it as UTF-8" in python(EXAMPLES / "demo.py", "wide.txt", status=1)


@pytest.mark.parametrize("name", ["own_rule.py", "jax_train.py"])
def test_small_examples_learn(python, name):
    assert losses(python(EXAMPLES / name))[-1] < 0.01


def test_the_torchrun_example_resumes(python):
    outputs = []
    for ranks in (2, 1):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launch = (
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        )
        outputs.append(
            python(*launch, EXAMPLES / "fsdp_train.py", "folder", GLOO_SOCKET_IFNAME="lo")
        )
    assert "step 30" in outputs[0] and "step 60" in outputs[1]
    assert losses(outputs[1]) < losses(outputs[0])
