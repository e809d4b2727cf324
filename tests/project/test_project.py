"""The public names, the direction of imports, and the wheel."""

import ast
import collections
import graphlib
import importlib.util
import shutil
import sys
import zipfile

import slimstep
import slimstep.backends.gpu.codegen
import slimstep.jax
import slimstep.optim

FAMILY = "Adagrad Adam AdamW AdEMAMix LAMB LARS Lion Muon RMSprop SGD"
OPTIMIZERS = {
    *FAMILY.split(),
    *(f"{name}8bit" for name in FAMILY.split()),
    "Adam4bit",
    "AdamW4bit",
    "AdamW2bit",
    "Optimizer",
    *("Adadelta", "Adafactor", "Adamax", "NAdam", "RAdam", "ScheduleFreeAdamW"),
}


def names(text):
    return set(text.split())


def own(kind, base=object):
    return {name for name in dir(kind) if not name.startswith("_")} - set(dir(base))


def test_the_public_names_are_promises():
    """Add to these freely. Removing one breaks somebody's program."""
    assert set(slimstep.__all__) == OPTIMIZERS | names(
        "CheckpointError DeviceId GradientAccumulator LossScaler LowPrecisionState MultiGradients "
        "NonFiniteError Rule SlimstepWarning Sparse State clip_by_norm clip_by_value global_norm "
        "is_finite scale_gradient"
    )
    assert set(slimstep.optim.__all__) == OPTIMIZERS | names(
        "MuonAdamW AdamWScheduleFree Streaming stream"
    )
    assert set(slimstep.jax.__all__) == names(
        "CompressedMoments OptimizerState ScheduleFreeState adadelta adafactor adagrad adam adamax "
        "adamaxw adamw ademamix amsgrad from_optax_state from_rule lamb lars lion muon nadam nadamw "
        "radam rmsprop schedule_free_adamw schedule_free_eval_params sgd"
    )
    assert set(slimstep.backends.__all__) == names(
        "Backend Batch Buffer DeviceId Kernel Layout Memory Totals Unavailable cpu_launcher hookimpl "
        "Executor Operands TableLauncher TensorTable first_available Launcher scalar_rows"
    )
    assert set(slimstep.backends.gpu.codegen.__all__) == names(
        "Level Node Program ScalarProgram TracedKernel needed_for probe trace_kernel"
    )
    for module in (slimstep, slimstep.optim, slimstep.jax, slimstep.backends):
        assert all(hasattr(module, name) for name in module.__all__)
    shared = names(
        "default_state ema_weights estimate_memory last_step load memory_savings_vs_fp32 "
        "memory_usage moments rule save step_count"
    )
    assert own(slimstep.AdamW) == shared | names(
        "load_state_dict param_groups state_dict step step_multi"
    )
    base = slimstep.optim.Optimizer.__base__
    assert own(slimstep.optim.AdamW, base) == shared | names(
        "accumulate_in_backward gradients step_in_backward torch_state_dict"
    )


def test_the_manual_builds_with_every_link_and_every_public_name(python, root, tmp_path):
    python("-m", "sphinx", "-W", "--keep-going", "-q", "-c", root / "docs", root, "site")
    text = (tmp_path / "site" / "docs" / "api.html").read_text()
    modules = (
        slimstep,
        slimstep.optim,
        slimstep.jax,
        slimstep.backends,
        slimstep.backends.gpu.codegen,
    )
    public = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    public += ["slimstep.integrations.transformers.configure"]
    assert [name for name in public if f'id="{name}"' not in text] == []


def imports(path, source):
    package = ".".join(("slimstep", *path.relative_to(source).parent.parts))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way(root):
    source, seen = root / "src", 0
    for layer, allowed in (("core", {"core"}), ("backends", {"core", "backends"})):
        for path in (source / layer).rglob("*.py"):
            for name in imports(path, source):
                top, part, *_ = [*name.split("."), ""]
                if top == "slimstep":
                    assert part in allowed, f"{path} imports {name}"
                elif layer == "core":
                    assert top in {*sys.stdlib_module_names, "array_api_compat"}, (
                        f"{path} imports {name}"
                    )
                seen += 1
    assert seen > 300


def import_graph(source):
    """The modules of slimstep that each one imports, counting imports in functions and for types."""
    paths = {
        ("slimstep", *path.relative_to(source).with_suffix("").parts): path
        for path in source.rglob("*.py")
    }
    paths = {name[:-1] if name[-1] == "__init__" else name: path for name, path in paths.items()}
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for name in imports(path, source):
            parts = tuple(name.split("."))
            while parts and parts not in paths:
                parts = parts[:-1]
            if parts and parts != module and not name.startswith("slimstep.conformance"):
                graph[module].add(parts)
    return graph


#: Each of these imports only those before it.
CORE_LAYERS = [
    "errors", "pickling",
    "elements", "arrays", "tree", "checks", "locks", "atomic_file", "kernels", "quantization",
    "rules", "runtime", "options", "state", "gradients", "step", "constructors", "standstill", "groups",
    "driver", "optimizer", "schedule_free",
]  # fmt: skip


def test_the_cores_layers_import_only_those_before_them(root):
    edges = [
        (module, target)
        for module, targets in import_graph(root / "src").items()
        for target in targets
        if module[1:2] == ("core",) and len(module) > 2
    ]
    present = {path.stem for path in (root / "src" / "core").glob("[!_.]*")}
    assert present <= set(CORE_LAYERS), "give each new module or package its place"
    rank = CORE_LAYERS.index
    assert [(module, target) for module, target in edges if rank(target[2]) > rank(module[2])] == []
    assert len(edges) > 150


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " ← ".join(map(".".join, error.args[1]))
    return None


def test_no_modules_import_each_other_in_a_circle(root):
    assert circle_in(import_graph(root / "src")) is None


def test_no_packages_import_each_other_in_a_circle(root):
    """Among the members of any package, with each subpackage taken as a whole."""
    siblings = collections.defaultdict(set)
    for module, targets in import_graph(root / "src").items():
        for target in targets:
            if forks := [at for at, (a, b) in enumerate(zip(module, target), 1) if a != b]:
                siblings[module[: forks[0]]].add(target[: forks[0]])
    assert ("slimstep", "core") in siblings["slimstep", "optim"]
    assert circle_in(siblings) is None


def test_the_wheel_holds_everything_and_runs_anywhere(python, root, tmp_path):
    ignore = shutil.ignore_patterns("__pycache__", ".*", "*.egg-info")
    for name in ("src", "conformance"):
        shutil.copytree(root / name, tmp_path / "project" / name, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(root / name, tmp_path / "project")
    project = tmp_path / "project"
    files = {str(p.relative_to(project)).removeprefix("src/") for p in project.glob("*/**/*.*")}
    python("-m", "build", "--wheel", "--no-isolation", "project")
    with zipfile.ZipFile(next(project.glob("dist/*.whl"))) as wheel:
        assert {
            name.removeprefix("slimstep/") for name in wheel.namelist() if "dist-info" not in name
        } == files
        wheel.extractall(tmp_path / "site")
    assert str(tmp_path / "site") in python(
        "-c", "import slimstep.conformance as c; print(c.__file__)"
    )
    assert "conforms" in python("-m", "slimstep", "conformance", "-k", "adamw-int8-float32")
