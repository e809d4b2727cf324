"""A fixture for test modules that compile many programs and compute little. Import it to use it."""

import pytest
from jax._src import compiler

#: Together they compile four times as fast. The example and the benchmark run without them.
OPTIONS = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


def compile_quickly(monkeypatch):
    usual = compiler.get_compile_options

    def quick(*arguments, env_options_overrides=None, **others):
        overrides = OPTIONS | (env_options_overrides or {})
        return usual(*arguments, env_options_overrides=overrides, **others)

    monkeypatch.setattr(compiler, "get_compile_options", quick)


@pytest.fixture(autouse=True)
def quick_compilation(monkeypatch):
    compile_quickly(monkeypatch)
