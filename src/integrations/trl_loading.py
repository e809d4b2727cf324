"""Has a TRL trainer that is given a model's name load that model on the host, to be streamed.

Left alone, TRL loads with `device_map="auto"` and in float32.
"""

import inspect
import typing
from collections.abc import Callable
from typing import Any

import torch
import transformers

from ..optim.streaming.host import memory_for_this_process

_FLOAT32 = ("float32", torch.float32)


def load_on_host(
    call: inspect.BoundArguments, host_bytes: Callable[[torch.nn.Module], int]
) -> None:
    """Edit the arguments of a trainer's `__init__`. Raises MemoryError if float32 cannot fit.

    Args:
        call: The arguments. They stay as they are unless they are those of a TRL trainer.
        host_bytes: Gives the memory that a full fine-tune of a model takes.
    """
    arguments, parameters = call.arguments, call.signature.parameters
    if not (isinstance(name := arguments.get("model"), str) and "args" in parameters):
        return
    if (args := _trl_config(arguments.get("args"), parameters["args"].annotation, name)) is None:
        return
    arguments["args"] = args
    args.model_init_kwargs = loading = {**(args.model_init_kwargs or {}), "device_map": None}
    if loading.get("dtype", "float32") in _FLOAT32 and (model := _meta_model(name, loading)):
        weights = sum(it.nbytes for it in model.parameters())
        needed = weights if arguments.get("peft_config") else host_bytes(model)
        if needed > (available := memory_for_this_process()[0]):
            raise MemoryError(
                f"in float32, which is TRL's default, streaming {name} needs {needed / 1e9:.1f} GB "
                f"of host memory, and {available / 1e9:.1f} GB is available. bfloat16 saves "
                f"{weights / 2e9:.1f} GB: give TRL's script --dtype bfloat16, or write "
                'model_init_kwargs={"dtype": "bfloat16"} in the trainer\'s config'
            )


def _trl_config(args: Any, annotation: Any, name: str) -> Any:
    """`args`, or the config that a TRL trainer would make from them. None for any other trainer."""
    if hasattr(args, "model_init_kwargs"):
        return args
    for cls in typing.get_args(annotation):
        if "model_init_kwargs" in getattr(cls, "__dataclass_fields__", ()):
            if args is None:
                return cls(f"{name.split('/')[-1]}-{cls.__name__.removesuffix('Config')}")
            return cls(**args.to_dict() | {"hub_token": args.hub_token})  # `to_dict` hides it.
    return None


def _meta_model(name: str, loading: dict[str, Any]) -> torch.nn.Module | None:
    """The model in float32 with no weights. None if transformers itself lacks its class."""
    where = {key: loading[key] for key in ("revision", "subfolder") if key in loading}
    values, _ = transformers.PreTrainedConfig.get_config_dict(name, **where)
    architecture, *_ = values.get("architectures") or [""]
    if (cls := getattr(transformers, architecture, None)) is None:
        return None
    with torch.device("meta"):
        model: torch.nn.Module = cls(cls.config_class.from_dict(values))
    return model.float()
