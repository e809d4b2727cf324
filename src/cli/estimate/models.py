"""Builds a transformers or diffusers model from its config, on the meta device."""

import contextlib
import importlib
import itertools
import logging
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ...core.arrays import dtype_name
from .usage import CannotFollow
from .weights import Tensor, Weights

_MAX_LAYERS, _MAX_LABELS, _MAX_MODULES = 2_000, 1_000_000, 200_000
#: Keys that would load code from a repository, replace layers, or keep outputs that training drops.
_IGNORED_KEY = re.compile(
    r"auto_map|quantization_config|_?(attn|experts)_implementation\w*|custom_pipelines"
    r"|output_(attentions|hidden_states)|(gradient|activation)_checkpointing|return_dict"
)
#: Their constructors do so where there is a GPU, whatever USE_HUB_KERNELS says.
_LOAD_HUB_KERNELS = ("mra", "rwkv", "yoso")


@contextlib.contextmanager
def foreign_code(action: str) -> Iterator[None]:
    """Run a library's model quietly and with no kernels from the hub. Any error is `CannotFollow`."""
    kernels = os.environ.get("USE_HUB_KERNELS")
    os.environ["USE_HUB_KERNELS"] = "NO"
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except CannotFollow:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise CannotFollow(f"{action} failed with {type(error).__name__}: {reason}") from error
    finally:
        logging.disable(logging.NOTSET)
        del os.environ["USE_HUB_KERNELS"]
        if kernels is not None:
            os.environ["USE_HUB_KERNELS"] = kernels


def _cleaned(value: Any, key: str = "") -> Any:
    """A config without the ignored keys. Raises for a count that would take long to build."""
    if isinstance(value, dict):
        return {k: _cleaned(it, k) for k, it in value.items() if not _IGNORED_KEY.fullmatch(k)}
    if isinstance(value, list):
        return [_cleaned(it, key) for it in value]
    is_depth = re.fullmatch(r"(n|num)_\w*layers?|(en|de)coder_layers|depths?", key)
    limit = _MAX_LAYERS if is_depth else _MAX_LABELS if key == "num_labels" else None
    if limit and isinstance(value, int | float) and value > limit:
        raise ValueError(f"the config's {key} is {value}, over the limit of {limit:,}")
    return value


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise CannotFollow(f"building the model needs {name}: pip install {name}") from None


def _model_class(library: Any, name: object, base: type) -> Any:
    found = getattr(library, name, None) if isinstance(name, str) else None
    return found if isinstance(found, type) and issubclass(found, base) else None


def _lacks(library: Any, name: object) -> CannotFollow:
    return CannotFollow(
        f"{library.__name__} {library.__version__} has no model {name!r}, and no code from a "
        "repository is run"
    )


def _transformers_model(values: dict[str, Any], has_own_code: bool) -> Any:
    transformers = _library("transformers")
    name = (values.get("architectures") or [None])[0]
    cls = _model_class(transformers, name, transformers.PreTrainedModel)
    kind = values.pop("model_type", None) or (cls and cls.config_class.model_type)
    if kind not in transformers.CONFIG_MAPPING or (name and has_own_code and not cls):
        raise _lacks(transformers, name or kind)
    if kind in _LOAD_HUB_KERNELS:
        raise CannotFollow(f"{kind} would load a kernel's code from the hub")
    config = transformers.AutoConfig.for_model(kind, **values)
    # With no architecture named, a language model's head is the likeliest, and the largest.
    for classes in (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_MAPPING,
    ):
        cls = cls or classes.get(type(config), None)
    if cls is None:
        raise _lacks(transformers, name or kind)
    return cls(config)


def _diffusers_model(values: dict[str, Any]) -> Any:
    diffusers = _library("diffusers")
    if not (cls := _model_class(diffusers, values["_class_name"], diffusers.ModelMixin)):
        raise _lacks(diffusers, values["_class_name"])
    return cls.from_config(values)


def build(config: dict[str, Any], dtype: str) -> torch.nn.Module:
    """The model that a config describes, in training mode, from the installed library's own code."""
    values, modules = _cleaned(config), itertools.count()

    def count_module(*_: object) -> None:
        if next(modules) > _MAX_MODULES:
            raise CannotFollow(f"the model has more than {_MAX_MODULES:,} modules")

    default = torch.get_default_dtype()
    hook = torch.nn.modules.module.register_module_module_registration_hook(count_module)
    try:
        with foreign_code("building the model"):
            is_diffusers = "_class_name" in values
            _library("diffusers" if is_diffusers else "transformers")
            torch.set_default_dtype(getattr(torch, dtype))
            with torch.device("meta"):
                if is_diffusers:
                    model: torch.nn.Module = _diffusers_model(values)
                else:
                    model = _transformers_model(values, "auto_map" in config)
            # Some constructors name a device or a dtype of their own.
            for parameter in model.to("meta").parameters():
                if parameter.is_floating_point():
                    parameter.data = parameter.data.to(getattr(torch, dtype))
            return model.train()
    finally:
        hook.remove()
        torch.set_default_dtype(default)


def set_checkpointing(model: Any, is_on: bool) -> bool:
    """Turn activation checkpointing on or off. Returns False if the model has none."""
    with foreign_code("activation checkpointing"):
        try:
            if hasattr(model, "enable_gradient_checkpointing"):  # diffusers
                (
                    model.enable_gradient_checkpointing
                    if is_on
                    else model.disable_gradient_checkpointing
                )()
            elif is_on:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            else:
                model.gradient_checkpointing_disable()
        except ValueError:
            return False
    return True


def weights_of(model: torch.nn.Module) -> Weights:
    """The model's parameters, each tied one once."""
    parameters = {
        name: Tensor(tuple(it.shape), dtype_name(it))
        for name, it in model.named_parameters()
        if it.requires_grad
    }
    frozen = [*model.buffers(), *(it for it in model.parameters() if not it.requires_grad)]
    return Weights(parameters, sum(it.nbytes for it in frozen))
