"""Makes a micro-batch of meta tensors for a model, and computes its training loss."""

import inspect
import math
from typing import Any

import torch

from .meta_device import tensors_in
from .usage import CannotFollow

_DEFAULT_TOKENS = 1024
#: The positions of the latent of a 1,024 × 1,024 image, for a denoiser whose config gives no size.
_DEFAULT_LATENT = 128 * 128
#: The tokens of a denoiser's prompt: CLIP's for a UNet, and T5's for a transformer.
_CLIP_TOKENS, _T5_TOKENS = 77, 512


def _is_denoiser(model: Any) -> bool:
    return not hasattr(model, "main_input_name")


def _text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def vocabulary_size(model: Any) -> int | None:
    """The width of the model's logits, if it has tokens."""
    return None if _is_denoiser(model) else getattr(_text_config(model), "vocab_size", None)


def default_length(model: Any) -> int | None:
    """The length of a sequence that the user gave none for. None if the model's input is fixed."""
    if _is_denoiser(model):
        side = model.config.get("sample_size")
        return math.prod(_pair(side)) if side else _DEFAULT_LATENT
    if model.main_input_name == "pixel_values":
        return None
    config = _text_config(model)
    # RoBERTa's first two positions are padding, so a longest sequence is a little shorter.
    limits = ("max_position_embeddings", "max_target_positions")
    longest: int = min(getattr(config, it, None) or _DEFAULT_TOKENS for it in limits)
    return min(_DEFAULT_TOKENS, longest - longest % 8 or longest)


def describe(model: Any, batch: int, length: int | None) -> str:
    """The micro-batch in words."""
    if length is None:
        return f"{batch:,} × 1 image"
    return f"{batch:,} × {length:,} {'latent pixels' if _is_denoiser(model) else 'tokens'}"


def compute_loss(model: Any, batch: int, length: int | None) -> torch.Tensor:
    """The loss of one micro-batch with no padding. As in a trainer, the outputs are dropped."""
    accepted = inspect.signature(model.forward).parameters
    make_inputs = _denoiser_inputs if _is_denoiser(model) else _transformers_inputs
    inputs = make_inputs(model, batch, length)
    outputs = model(**{name: it for name, it in inputs.items() if name in accepted})
    loss: torch.Tensor | None = getattr(outputs, "loss", None)
    return next(tensors_in(outputs)).float().square().mean() if loss is None else loss


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _integers(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.int64, device="meta")


def _floats(model: Any, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=model.dtype, device="meta")


def _transformers_inputs(model: Any, batch: int, length: Any) -> dict[str, Any]:
    config, name = model.config, type(model).__name__
    inputs: dict[str, Any] = {"use_cache": False}
    if model.main_input_name == "input_ids":
        # Ordinary tokens: some models treat padding, or the end of a sequence, differently.
        inputs["input_ids"] = _integers(batch, length) * (_text_config(model).vocab_size // 2)
        inputs["attention_mask"] = _integers(batch, length)
    elif model.main_input_name == "pixel_values" and hasattr(config, "image_size"):
        inputs["pixel_values"] = _floats(
            model, batch, config.num_channels, *_pair(config.image_size)
        )
    elif config.model_type == "whisper":
        frames = 2 * config.max_source_positions
        inputs["input_features"] = _floats(model, batch, config.num_mel_bins, frames)
    else:
        raise CannotFollow(f"the size of {name}'s {model.main_input_name} is not known")
    if name.endswith(("CausalLM", "MaskedLM", "LMHeadModel", "Generation")):
        inputs["labels"] = _integers(batch, length)
    elif config.is_encoder_decoder:
        inputs["decoder_input_ids"] = _integers(batch, length)
    return inputs


def _denoiser_inputs(model: Any, batch: int, length: Any) -> dict[str, Any]:
    """The arguments of diffusers' image models, each of which takes some of them."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    if "timestep" not in accepted:
        raise CannotFollow(f"{type(model).__name__} is not a denoiser")
    side = math.isqrt(length - 1) + 1
    latent = _floats(model, batch, config.in_channels, side, side)
    prompt = _CLIP_TOKENS if "sample" in accepted else _T5_TOKENS
    inputs: dict[str, Any] = {"timestep": _integers(batch)}
    if "img_ids" in accepted or "img_shapes" in accepted:  # They take patches of 2 × 2 pixels.
        patches = (side // 2) ** 2
        latent = _floats(model, batch, patches, config.in_channels)
        inputs["img_ids"], inputs["txt_ids"] = _floats(model, patches, 3), _floats(model, prompt, 3)
        inputs["img_shapes"] = [(1, side // 2, side // 2)] * batch
    inputs["sample"] = inputs["hidden_states"] = latent
    widths = ("joint_attention_dim", "caption_channels", "encoder_hid_dim", "cross_attention_dim")
    if width := next(filter(None, map(config.get, widths)), None):
        inputs["encoder_hidden_states"] = _floats(model, batch, prompt, width)
    if width := config.get("pooled_projection_dim"):
        inputs["pooled_projections"] = _floats(model, batch, width)
    if config.get("guidance_embeds"):
        inputs["guidance"] = _floats(model, batch)
    if config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
        inputs["class_labels"] = _integers(batch)
    if config.get("addition_embed_type") == "text_time":
        width = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        inputs["added_cond_kwargs"] = {
            "text_embeds": _floats(model, batch, width),
            "time_ids": _floats(model, batch, 6),
        }
    elif "use_additional_conditions" in config:
        inputs["added_cond_kwargs"] = {
            "resolution": _floats(model, batch, 2),
            "aspect_ratio": _floats(model, batch, 1),
        }
    return inputs
