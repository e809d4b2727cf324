"""Build one folder that runs `make gpu-check`'s checks on a machine with a GPU and no network."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
#: What the machine must have, or for transformers may lack. The bundle brings all other dependencies.
ASSUMED = ("llvmlite", "ml_dtypes", "numpy", "pluggy", "safetensors", "torch", "transformers")
MOST_BYTES = 60 * 10**6


def requirements():
    """The packages to bring, each with the floor that pyproject.toml gives it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    listed = project["dependencies"] + extras["torch"] + extras["transformers"]
    return [it for it in listed if Requirement(it).name not in (*ASSUMED, "slimstep")]


def python(*arguments):
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


def build(folder, python_version, processor):
    shutil.rmtree(folder, ignore_errors=True)
    (wheels := folder / "wheels").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as built:
        # By way of a source archive, so that no file of an earlier build gets into the wheel.
        python("build", "--quiet", "--no-isolation", "--outdir", built, ROOT)
        shutil.copy(next(Path(built).glob("*.whl")), wheels)
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python_version}"]
    options += [f"--platform={it}_{processor}" for it in ("manylinux_2_28", "manylinux2014")]
    python("pip", "download", *options, "--dest", wheels, *requirements())
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks", ignore=caches)
    shutil.copy(ROOT / "tools" / "gpu_bundle.sh", folder / "run.sh")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="of the machine with the GPU")
    parser.add_argument("--processor", default="x86_64", choices=("x86_64", "aarch64"))
    target = parser.parse_args()
    build(folder := ROOT / "build" / "gpu-bundle", target.python_version, target.processor)
    size = sum(it.stat().st_size for it in folder.rglob("*") if it.is_file())
    if size > MOST_BYTES:
        sys.exit(f"{folder} takes {size:,} bytes, over the limit of {MOST_BYTES:,}")
    print(f"{folder}: {size / 1e6:.1f} MB. Copy it to the machine, and run its run.sh.")
