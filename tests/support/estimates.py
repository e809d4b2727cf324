"""Runs `slimstep estimate` in this process, and writes the files that it reads."""

import contextlib
import io
import json
import math

from slimstep.cli import main

LLAMA = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 2000,
    "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "tie_word_embeddings": True, "dtype": "bfloat16",
}  # fmt: skip
LLAMA_PARAMETERS = 2000 * 128 + 128 + 2 * (3 * 128 * 128 + 3 * 128 * 384 + 2 * 128)
_ITEM_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1, "I8": 1, "BOOL": 1, "I64": 8}


def text_of(*arguments, status=0):
    """What the command prints: its report, or with another status its error."""
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        assert main(["estimate", *map(str, arguments)]) == status, errors.getvalue()
    return (errors if status else output).getvalue()


def estimate(*arguments):
    return json.loads(text_of(*arguments, "--json"))


def way(result, optimizer, **options):
    """The entry of a result for one way to train."""
    (found,) = (it for it in result["ways"] if it["options"] == {"optimizer": optimizer, **options})
    return found


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1))
    return path


def write_header(path, tensors):
    """A valid safetensors file whose data is a hole, so that a large model costs nothing."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        offsets = [end, end := end + _ITEM_BYTES[dtype] * math.prod(shape)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return path
