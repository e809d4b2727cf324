"""Tells the matrices of a model's hidden linear maps, which Muon is for, from its other parameters.

A parameter is judged by its name and its shape, and by its layer's type if the model is at hand.
Whatever is not recognised as such a matrix is left to AdamW, which is safe for any parameter.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

MATRIX, STACK, CONVOLUTION = "hidden matrix", "stack of matrices", "convolution"
EMBEDDING, VECTOR, FILTERS = "embedding", "norm, bias or vector", "per-channel filters"
UNKNOWN = "not a linear map"
#: The parts that Muon steps.
HIDDEN = (MATRIX, STACK, CONVOLUTION)

_CONVOLUTIONS = (
    nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d,
)  # fmt: skip


def _words(pattern: str) -> re.Pattern[str]:
    """Matches any of the alternatives as whole words of a name, between dots and underscores."""
    return re.compile(rf"(?<![a-z0-9])({pattern})\d*(?![a-z0-9])")


#: What torch's parametrizations, `weight_norm` and `spectral_norm` add to a weight's name.
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original\d*$|(weight)_(?:v|orig)$")
#: A block is a numbered member of a list that has named layers, as in "layers.3.mlp".
_BLOCK = re.compile(r"(.+?\.)\d+\..*[a-zA-Z]")
_LINEAR_MAP = _words(
    r"w|w[qkvio]|w?in|w?out|v\d|weights?|kernel|matrix|proj|projection|up|down|fc|qkv|lora"
)
_TABLE = _words(
    r"[a-z]?emb[a-z]*|tok|tokens?|pos|positions?|positional|query|queries|latents?|codebooks?"
    r"|tables?|filters?"
)
_EMBEDDING_LAYER = re.compile(
    r"(emb|embed|embedder|embeddings?|embedding_table|tokens?|wte|wpe|shared|codebooks?|bias"
    r"|words|positions?|queries)(_?\d+)?$|^embed_(?!.*proj)"
)
_INPUT_LAYER = _words(r"emb[a-z]*|stem|conv_in|proj_in|img_in|txt_in|patchify|input_proj")
_TOWER = re.compile(r".*(model|tower|encoder|decoder|backbone|visual|vision|audio)[^.]*\.")
_HEAD = _words(
    r"heads?|classifiers?|scores?|logits?|cls|pred|predict[a-z]+|outputs?|conv_out|conv_post"
    r"|proj_out|embed_out|unembed|final_layer|(text|visual|vision|audio)_projection"
    r"|(class|bbox)_embed"
)
#: These name a head inside a repeated block too.
_HEADS_ANYWHERE = ("head", "lm_head")
#: A convolution with at most this many channels on one side reads or writes pixels or samples.
_RAW_CHANNELS = 3


@dataclass
class _Entry:
    """One name of a parameter."""

    name: str
    param: Tensor
    #: The layer that computes with it, if the model is at hand.
    layer: nn.Module | None = None
    part: str = ""

    def __post_init__(self) -> None:
        plain = _PARAMETRIZED.sub(lambda match: match[1] or match[2], self.name)
        *self.path, self.leaf = plain.lower().split(".")
        self.owner = ".".join(plain.split(".")[:-1])
        self.shape = () if nn.parameter.is_lazy(self.param) else tuple(self.param.shape)
        block = _BLOCK.match(self.owner)
        #: How many names at the start of `path` lie outside any repeated block.
        self.outside = block[1].count(".") if block else len(self.path)

    @property
    def in_block(self) -> bool:
        return self.outside < len(self.path)

    @property
    def is_expert(self) -> bool:
        return "expert" in self.name.lower()

    @property
    def widths(self) -> tuple[int, int]:
        """The input's and the output's features, if it is a layer's weight."""
        is_transposed = getattr(self.layer, "transposed", False)
        return (self.shape[0], self.shape[1]) if is_transposed else (self.shape[1], self.shape[0])

    @property
    def layer_name(self) -> str:
        return next((it for it in reversed(self.path) if not it.isdigit()), "")


def _is_convolution(entry: _Entry) -> bool:
    if entry.leaf != "weight" or len(entry.shape) < 3:
        return False
    if entry.layer is not None:
        return "conv" in type(entry.layer).__name__.lower() or isinstance(
            entry.layer, _CONVOLUTIONS
        )
    return "conv" in entry.layer_name or (entry.shape[-1] <= 32 and not entry.is_expert)


def _kind(entry: _Entry) -> str:
    """What a parameter is, wherever in the model it sits."""
    layer, leaf, shape = entry.layer, entry.leaf, entry.shape
    if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
        return EMBEDDING
    is_linear = isinstance(layer, (nn.Linear, *_CONVOLUTIONS))
    label = entry.layer_name if layer is None else type(layer).__name__.lower()
    is_norm = not is_linear and re.search(r"(norm|ln)(_?\d+d?)?$", label)
    if is_norm or "bias" in leaf or sum(length > 1 for length in shape) < 2:
        return VECTOR
    if _is_convolution(entry):
        is_grouped = getattr(layer, "groups", 1) != 1 or shape[1] == 1
        return FILTERS if is_grouped else CONVOLUTION
    if leaf == "weight" and not is_linear and _EMBEDDING_LAYER.search(entry.layer_name):
        return EMBEDDING
    if _TABLE.search(leaf) and "proj" not in leaf:
        return EMBEDDING
    if leaf in ("q", "k", "v", "o", "r") and "att" in entry.layer_name:
        return MATRIX  # It may be split by head: (width, heads, head's width).
    if "conv" in leaf or not (_LINEAR_MAP.search(leaf) or entry.is_expert):
        return UNKNOWN
    return MATRIX if len(shape) == 2 else STACK if min(shape[-2:]) > 1 else VECTOR


def _mark_inputs(layers: Sequence[_Entry]) -> None:
    """Mark the layers that take raw data: the first of an embedder, and a tower's first convolution."""
    seen: set[str] = set()
    for entry in layers:
        path = ".".join(entry.path)
        tower = match[0] if (match := _TOWER.match(path)) else ""
        embedder = next(
            (
                ".".join(entry.path[: at + 1])
                for at, name in reversed(list(enumerate(entry.path)))
                if "patch_emb" in name or (not entry.in_block and _INPUT_LAYER.search(name))
            ),
            None,
        )
        is_embedder = embedder is not None and embedder not in seen
        is_first = not seen or (tower not in seen and not entry.in_block)
        seen |= {"", tower, embedder or ""}
        if entry.part == MATRIX and is_embedder:
            entry.part = "input layer"
        elif entry.part == CONVOLUTION and (
            is_embedder or is_first or entry.widths[0] <= _RAW_CHANNELS
        ):
            entry.part = "input convolution"


def _named_heads(layers: Sequence[_Entry]) -> list[_Entry]:
    """The last layer of each module that has a head's name, or of each member if that is a list."""
    last: dict[tuple[str, ...], _Entry] = {}
    for entry in layers:
        for at, name in enumerate(entry.path):
            if _HEAD.search(name) if at < entry.outside else name in _HEADS_ANYWHERE:
                is_numbered = "".join(entry.path[at + 1 : at + 2]).isdigit()
                is_list = is_numbered and (entry.in_block or name.endswith("s"))
                last[tuple(entry.path[: at + 1 + is_list])] = entry
    return list(last.values())


def _parallel_heads(head: _Entry, layers: Sequence[_Entry]) -> list[_Entry]:
    """The layers beside a head that have its input width, and whose output none of them can read.

    A layer may also read a half or a third of an output, as after a fused gate or attention.
    """
    siblings = [it for it in layers if it.path[:-1] == head.path[:-1] and it.part != EMBEDDING]
    readable = {it.widths[0] * parts for it in siblings for parts in (1, 2, 3)}
    return [
        it for it in siblings if it.widths[0] == head.widths[0] and it.widths[1] not in readable
    ]


def _mark_heads(entries: Sequence[_Entry], layers: Sequence[_Entry], declared: set[Tensor]) -> None:
    """Mark the layers that give the output: as the model says, by name, or else the last one."""
    heads = _named_heads(layers) + [it for it in layers if it.param in declared]
    heads = heads or [it for it in layers[-1:] if not it.in_block]
    heads += [other for it in heads for other in _parallel_heads(it, layers)]
    heads += [it for it in layers if it.part == CONVOLUTION and it.widths[1] <= _RAW_CHANNELS]
    heads += [it for it in entries if not it.in_block and _HEAD.search(it.leaf)]
    for entry in heads:
        if entry.part in HIDDEN:
            entry.part = "output head"


def classify(
    source: nn.Module | Iterable[tuple[str, Tensor]],
) -> list[tuple[str, Tensor, str]]:
    """Each trainable parameter of a model or of its `named_parameters()`, with its name and part."""
    declared: set[Tensor] = set()
    if isinstance(source, nn.Module):
        entries = [_Entry(*it) for it in source.named_parameters(remove_duplicate=False)]
        modules = dict(source.named_modules(remove_duplicate=False))
        for entry in entries:
            entry.layer = modules.get(entry.owner)
        head = getattr(source, "get_output_embeddings", lambda: None)()
        declared = set(head.parameters()) if isinstance(head, nn.Module) else set()
    else:
        entries = [_Entry(*it) for it in source]
    for entry in entries:
        entry.part = _kind(entry)
    if not isinstance(source, nn.Module):
        _mark_unnamed_embedding(entries)
    layers = [it for it in entries if it.leaf == "weight" and len(it.shape) > 1]
    layers = [it for it in layers if it.part != VECTOR or 1 in it.shape]  # Not a norm's table.
    _mark_inputs(layers)
    _mark_heads(entries, layers, declared)
    first: dict[Tensor, _Entry] = {}
    for entry in entries:
        if (kept := first.setdefault(entry.param, entry)).part in HIDDEN:  # It may be tied.
            kept.part = entry.part
    return [(it.name, it.param, it.part) for it in first.values() if it.param.requires_grad]


def _mark_unnamed_embedding(entries: Sequence[_Entry]) -> None:
    """With no layer types to go by, a first matrix that has no bias may well be an embedding."""
    for first in entries[:1]:
        has_bias = any(it.owner == first.owner and it.leaf == "bias" for it in entries)
        if first.part == MATRIX and not (has_bias or first.in_block):
            first.part = EMBEDDING
