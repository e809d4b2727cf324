"""The optimizer over trees of arrays, with a schedule-free rule's two modes."""

from collections.abc import Mapping
from typing import Any

from . import tree
from .arrays import Array
from .optimizer import Optimizer
from .state.averaging import NOT_TRAINING
from .step.signals import DeferredSignals
from .tree import Tree


class ScheduleFreeOptimizer(Optimizer):
    """An optimizer with `train` and `eval`. Save it and the weights in the same mode."""

    _is_training = True

    def train(self, params: Tree) -> Tree:
        """Move the parameters back to where training goes on, and return them as `step` does."""
        return self._switch(params, training=True)

    def eval(self, params: Tree) -> Tree:
        """Move the parameters to their average, to evaluate or keep, and return them."""
        return self._switch(params, training=False)

    def _switch(self, params: Tree, training: bool) -> Tree:
        leaves = tree.flatten(params)
        with self._engine.lock, DeferredSignals():
            if training == self._is_training:
                return params
            self._refuse_missing(leaves)
            moved = self._move_weights(self._parameters(leaves, complete=False), not training)
            self._is_training = training
            return tree.updated(params, list(leaves.values()), list((leaves | moved).values()))

    def _step(self, *args: Any, **options: Any) -> list[Array]:
        if not self._is_training:
            raise RuntimeError(NOT_TRAINING)
        return super()._step(*args, **options)

    def _export(self) -> dict[str, Any]:
        state = super()._export()
        for values in (
            state["hyperparameters"],
            *(it["options"] for it in state.get("groups", ())),
        ):
            values["train_mode"] = self._is_training
        return state

    def _load(self, stored: Mapping[str, Any], shared: bool) -> None:
        with self._engine.lock:
            super()._load(stored, shared)
            saved = [stored["hyperparameters"], *(it["options"] for it in stored.get("groups", ()))]
            self._is_training = all(it.get("train_mode", True) for it in saved)
