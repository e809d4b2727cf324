"""Resumes from the checkpoints that release 0.2.0 made with torch.distributed.checkpoint."""

import pickle
import tarfile

import numpy as np
import released_0_2_0 as released
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)


def resume(scratch, saved, case, form, loaded):
    """`saved` and `loaded` say how the model is cut. If they differ, state is rounded once more."""
    folder = scratch / f"{saved}-{case}-{form}"
    with tarfile.open(released.FOLDER / "dcp.tar.xz") as archive:
        members = [it for it in archive if it.name.startswith(f"./{folder.name}")]
        archive.extractall(scratch, members, filter="data")
    expected = pickle.loads((folder / "expected.pickle").read_bytes())
    model, options = released.cut_model(expected["weights"], loaded), released.dcp_options(form)
    optimizer = released.torch_optimizer(case, model, lr=1.0, backend="portable")
    if form == "full":
        optimizer.load_state_dict(torch.load(folder / "full.pt"))
    else:
        state = {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}
        dcp.load(state, checkpoint_id=folder)
        set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)
    assert (optimizer.step_count, optimizer.param_groups[-1]["lr"]) == (released.STEPS, released.LR)
    if "int4" in case:  # The release's step had no correction for rounding, and float32's has none.
        for group in optimizer.param_groups:
            group["state"] = "fp32"
    released.torch_step(optimizer, model, released.STEPS + 1)
    error = 0.3 if "int4" in case else 0.1 if "master" in case else 0.04
    if saved == loaded and saved != "columns":  # Its smallest shards are rounded once more.
        error = 0.01 if "master" in case else 1e-4
    for name, weights in released.weights_of(model).items():
        step = np.float32(expected["next"][name]) - expected["weights"][name]
        off = np.float32(weights) - expected["next"][name]
        assert np.linalg.norm(off) <= error * np.linalg.norm(step), (folder.name, name)
