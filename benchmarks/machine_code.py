"""Count the machine instructions in a CUDA kernel's fast loop, from its disassembly."""

import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path


def disassemble(cubin):
    """The kernel's instructions, with each label as an item that ends in a colon."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    nvdisasm = next(file.locate() for file in files if file.stem == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        listing = subprocess.check_output([nvdisasm, "--print-code", path], text=True)
    lines = re.findall(r"^(\.L\w+:)|/\*[0-9a-f]{4,}\*/\s+(.+?)\s*;", listing, re.MULTILINE)
    return [label or instruction for label, instruction in lines]


def fast_loop(code, vote="VOTEU?"):
    """The instructions that a warp issues for one whole block of finite values.

    The fast loop is the innermost that holds a `vote`, a load and a store. All from its head to its
    backward branch counts, predicated or not, so a branch within it can only lower the true count.
    """
    labels = {item[:-1]: index for index, item in enumerate(code) if item.endswith(":")}
    loops = [
        [item for item in code[labels[target[1]] : end + 1] if not item.endswith(":")]
        for end, instruction in enumerate(code)
        if (target := re.search(r"\bBRA\b.*\((\.L\w+)\)", instruction))
    ]
    # A branch back from code that is out of line spans an exit, and is no loop.
    loops = [x for x in loops if contains(x, vote) and not contains(x, "EXIT")]
    loop = min((x for x in loops if contains(x, "LDG?") and contains(x, "STG?")), key=len)
    if contains(loop, "CALL"):
        raise ValueError("the loop calls a subroutine, whose instructions would go uncounted")
    return loop


def contains(instructions, opcode):
    """Whether any instruction's opcode matches this regular expression."""
    return any(re.match(rf"(@\S+ )?({opcode})\b", instruction) for instruction in instructions)
