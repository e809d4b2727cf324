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
#: The dependencies that the bundle brings. They are pure Python, so any machine can install them.
BROUGHT = ("accelerate", "array-api-compat", "platformdirs")
MOST_BYTES = 60 * 10**6


def requirements():
    """The packages to bring, each with the floor that pyproject.toml gives it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    listed = project["dependencies"] + project["optional-dependencies"]["transformers"]
    return [it for it in listed if Requirement(it).name in BROUGHT]


def python(*arguments):
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


def build(folder):
    shutil.rmtree(folder, ignore_errors=True)
    (wheels := folder / "wheels").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as built:
        # By way of a source archive, so that no file of an earlier build gets into the wheel.
        python("build", "--quiet", "--no-isolation", "--outdir", built, ROOT)
        shutil.copy(next(Path(built).glob("*.whl")), wheels)
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12"]
    python("pip", "download", *options, "--platform=any", "--dest", wheels, *requirements())
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks", ignore=caches)
    shutil.copy(ROOT / "tools" / "gpu_bundle.sh", folder / "run.sh")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    build(folder := ROOT / "build" / "gpu-bundle")
    size = sum(it.stat().st_size for it in folder.rglob("*") if it.is_file())
    if size > MOST_BYTES:
        sys.exit(f"{folder} takes {size:,} bytes, over the limit of {MOST_BYTES:,}")
    print(f"{folder}: {size / 1e6:.1f} MB. Copy it to the machine, and run its run.sh.")
