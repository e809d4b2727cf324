"""Run conformance and the benchmark on every GPU that a backend finds; write gpu-report.md."""

import subprocess
import sys
from pathlib import Path

from slimstep.backends import Unavailable, registry


def gpus():
    for name, backend in registry.installed().backends.items():
        try:
            yield from ((name, device) for device in backend.devices() if device.kind != "cpu")
        except Unavailable as reason:
            print(f"{name}: {reason}")


def main():
    report, failed = ["# GPU report"], False
    for backend, device in gpus():
        models = ("gpt2", "1b") if device.kind == "cuda" else ("gpt2",)
        for command in (["conformance"], *(["bench", "--model", model] for model in models)):
            command += ["--backend", backend, "--device", str(device)]
            print("slimstep", *command, flush=True)
            done = subprocess.run(
                [sys.executable, "-m", "slimstep", *command], capture_output=True, text=True
            )
            failed |= done.returncode != 0
            output = done.stdout + (done.stderr[-4000:] if done.returncode else "")
            report.append(f"## slimstep {' '.join(command)}\n\n```\n{output}```")
    if len(report) == 1:
        sys.exit("no GPU was found, so nothing was checked")
    Path("gpu-report.md").write_text("\n\n".join(report) + "\n")
    print(f"wrote gpu-report.md: {'something FAILED' if failed else 'all passed'}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
