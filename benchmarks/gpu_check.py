"""Check and time slimstep on this machine's GPU, within eight minutes; write gpu-report.md."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from slimstep import conformance
from slimstep.backends import Unavailable, registry
from slimstep.conformance.subject import FORMATS
from slimstep.conformance.test_rules import CASES

HERE = Path(__file__).parent
#: The conformance tests of AdamW's step, in parts.
ADAMW = [f"test_step[adamw-{format}-" for format in (*FORMATS, "sparse")]
PACKAGES = ("slimstep", "torch", "cuda-bindings", "triton", "jax", "transformers", "accelerate")


class Part(NamedTuple):
    name: str
    #: Python's arguments.
    arguments: list[str]


def first_gpus():
    """Each backend's first GPU. Conformance reaches the others from there."""
    for name, backend in registry.installed().backends.items():
        try:
            yield from [(name, it) for it in backend.devices() if it.kind != "cpu"][:1]
        except Unavailable as reason:
            print(f"{name}: {reason}")


def has_jax_for_gpus():
    """Whether optax and one of JAX's GPU plugins are installed. Importing JAX would take the memory."""
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return bool(plugins and importlib.util.find_spec("optax"))


def selections(backend, device):
    """pytest expressions that divide conformance, apart from `ADAMW`, among processes."""
    files = {path.name for path in Path(conformance.__file__).parent.glob("test_*.py")}
    absent = {"test_cuda_with_torch.py"} if (backend, device.kind) != ("torch", "cuda") else set()
    absent |= {"test_jax.py"}  # It is for the backend "jax".
    absent |= {"test_cuda.py"} if device.kind not in ("cuda", "xpu") else set()
    steps = [f"test_step[{case}-" for case in CASES if case != "adamw"]
    return [*sorted(files - absent - {"test_rules.py"}), "test_rules.py and not test_step[", *steps]


def conformance_part(backend, device, selection):
    command = ["-m", "slimstep", "conformance", f"--backend={backend}", f"--device={device}"]
    command += ["--quick"] * (backend == "triton")  # Each of its kernels compiles for seconds.
    return Part(f"{backend} conformance: {selection}", [*command, "-k", selection])


def first_checks(gpus):
    yield Part("devices", ["-m", "slimstep", "devices"])
    for backend, device in gpus:
        if backend != "triton":  # Its kernels compile too slowly for this stage.
            yield from (conformance_part(backend, device, selection) for selection in ADAMW)


def headline_timings(gpus):
    for backend, device in gpus:
        if (backend, device.kind) == ("torch", "cuda"):
            yield Part("torch timing", [str(HERE / "gpu_timing.py"), f"--device={device}"])


def checks(gpus):
    for backend, device in gpus:
        if backend == "torch":
            yield Part("training", [str(HERE / "gpu_train.py"), f"--device={device}"])
        if (backend, device.kind) == ("torch", "cuda"):
            yield Part("7B in 24 GB", [str(HERE / "gpu_offload.py"), "7b", f"--device={device}"])
    for backend, device in gpus:
        for selection in ADAMW * (backend == "triton") + selections(backend, device):
            yield conformance_part(backend, device, selection)


def timings(gpus):
    for backend, device in gpus:
        if (backend, device.kind) == ("torch", "cuda"):
            yield Part(
                "offload timing", [str(HERE / "gpu_offload.py"), "link", f"--device={device}"]
            )
            for size in ("1b", "14b") if importlib.util.find_spec("transformers") else ():
                command = [str(HERE / "gpu_streaming.py"), size, f"--device={device}"]
                yield Part(f"streaming {size}", command)
        elif backend == "triton":
            yield Part("Triton timing", [str(HERE / "gpu_triton.py"), f"--device={device}"])
        else:
            command = ["-m", "slimstep", "bench", f"--backend={backend}", f"--device={device}"]
            yield Part(f"{backend} timing", [*command, "--no-peers"])
    if has_jax_for_gpus():
        yield Part(
            "jax timing",
            [
                str(HERE / "jax_step.py"),
                "--platform=gpu",
                "--layers=4",
                "--width=4096",
                "--formats",
            ],
        )


#: In order of value, so that a run that is cut short tells the most: the parts, whether they can
#: share the GPU, and the seconds from the start by which they must end.
STAGES = (
    (first_checks, True, 60),
    (headline_timings, False, 160),
    (checks, True, 400),
    (timings, False, 470),
)


def environment():
    """The versions that a reader of the report needs."""
    versions = {
        it.name.lower().replace("_", "-"): it.version
        for it in reversed(list(importlib.metadata.distributions()))
    }
    installed = [f"{name} {versions[name]}" for name in PACKAGES if name in versions]
    return ", ".join([platform.platform(), f"Python {platform.python_version()}", *installed])


def run_part(part, seconds):
    """Its outcome and its output. Past the limit, it is stopped with all that it has started."""
    if seconds <= 0:
        return "NOT RUN, for lack of time", ""
    with subprocess.Popen(
        [sys.executable, "-u", *part.arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "TIMED OUT", process.communicate()[0]
    return "FAILED" if process.returncode else "passed", output


class Report:
    """Gains a section as each part ends, so a run that is cut short leaves what it has learned."""

    def __init__(self, path):
        self._path, self._lock, self.outcomes = path, threading.Lock(), []
        path.write_text("# GPU report\n", "utf-8")

    def write(self, text):
        with self._lock, self._path.open("a", encoding="utf-8") as file:
            file.write(f"\n{text}\n")

    def run(self, parts, jobs, seconds):
        """Run `jobs` parts at a time, and stop any that is not done `seconds` from now."""
        deadline = time.monotonic() + seconds

        def run_and_write(part):
            start = time.monotonic()
            outcome, output = run_part(part, deadline - start)
            print(title := f"{part.name}: {outcome} ({time.monotonic() - start:.0f} s)", flush=True)
            self.write(f"## {title}\n\n```\n{output[-8000:]}```")
            return outcome

        with ThreadPoolExecutor(jobs) as pool:
            self.outcomes += pool.map(run_and_write, parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    options, gpus = parser.parse_args(), list(first_gpus())
    report, start = Report(options.report), time.monotonic()
    report.write(environment())
    if not gpus:
        report.write(summary := "No GPU was found, so nothing was checked.")
        sys.exit(summary)
    for parts, can_share, end in STAGES:
        seconds = start + end * options.patience - time.monotonic()
        report.run(parts(gpus), options.jobs if can_share else 1, seconds)
    if not has_jax_for_gpus():
        report.write("JAX was not timed: that needs optax, and JAX built for this GPU.")
    passed, parts = report.outcomes.count("passed"), len(report.outcomes)
    report.write(summary := f"{passed} of {parts} parts passed.")
    print(f"{summary} See {options.report}, where each timing stands beside its target.")
    sys.exit(passed < parts)


if __name__ == "__main__":
    main()
