"""Run a script or module as python would, with a slimstep optimizer in each of its Trainers."""

import argparse
import ast
import contextlib
import re
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from .program import after_import, find_program

if TYPE_CHECKING:
    from ..integrations.every_trainer import EveryTrainer

#: A value such as int8 or /mnt/scratch, which needs no quotes.
_BARE_TEXT = re.compile(r"[\w./\\:~-]+")
_LONGEST_OPTION = 10_000
_NO_TRAINER = (
    "the program ended, and no Hugging Face Trainer had trained in its process, so {} was not used. "
    "If it is a launcher, have it launch `-m slimstep run`. If it has a loop of its own, name a "
    "class of slimstep.optim there."
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.usage = "%(prog)s --optimizer NAME [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--optimizer", required=True, metavar="NAME", help="a class of slimstep.optim"
    )
    parser.add_argument(
        "--gradients", choices=["fp32", "bf16", "int8"], help="sum gradients in a store"
    )
    parser.add_argument("--offload", choices=["cpu", "disk"], help="move the state and the store")
    parser.add_argument(
        "--stream", action="store_true", help="keep the weights on the host, and stream them"
    )
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        type=_key_and_value,
        metavar="KEY=VALUE",
        help="an argument of the optimizer; VALUE is a Python literal, a word or a path",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")


def run(options: argparse.Namespace) -> int:
    """Run the program. Its exceptions and its exit status pass through."""
    try:
        arguments = _optimizer_arguments(options)
        program = find_program(options.program, options.is_module)
    except ValueError as error:
        _fail(error)
    patch: EveryTrainer | None = None

    def patch_trainer() -> None:
        nonlocal patch
        from ..integrations.every_trainer import EveryTrainer

        try:
            patch = undo.enter_context(EveryTrainer(options.optimizer, arguments, options.stream))
        except (ImportError, ValueError) as error:
            _fail(error)

    # The program imports transformers itself: it may first set variables that the import reads.
    with contextlib.ExitStack() as undo, after_import("transformers.trainer", patch_trainer):
        try:
            program()
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise
    if not (patch and patch.has_trained):
        _fail(_NO_TRAINER.format(options.optimizer))
    return 0


def _fail(cause: object) -> NoReturn:
    print(f"slimstep: {cause}", file=sys.stderr)
    sys.exit(2)


def _key_and_value(text: str) -> tuple[str, Any]:
    """Parse one `--option`, without running any of it."""
    if len(text) > _LONGEST_OPTION:
        raise argparse.ArgumentTypeError(f"expected at most {_LONGEST_OPTION:,} characters")
    key, _, value = map(str.strip, text.partition("="))
    if not (key.isidentifier() and value):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    try:
        return key, ast.literal_eval(value)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        if _BARE_TEXT.fullmatch(value):
            return key, value
    raise argparse.ArgumentTypeError(
        f"the value of {key} must be a Python literal, such as 0.9, True, (0.9, 0.95) or 'text'; "
        f"got {value!r}"
    )


def _optimizer_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments for `configure`, from the flags and each `--option`."""
    flags = {"gradients": options.gradients, "offload": options.offload}
    arguments = {key: value for key, value in flags.items() if value is not None}
    for key, value in options.option:
        if key in arguments:
            raise ValueError(f"{key} is given twice, as {arguments[key]!r} and {value!r}")
        arguments[key] = value
    return arguments
