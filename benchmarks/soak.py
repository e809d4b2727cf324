"""Run 100,000 steps, and watch the process's memory and the error against float32 state."""

import numpy as np

import slimstep as ss
from slimstep.cli.table import table
from slimstep.cli.timing import resident_bytes

STEPS, REPORTS, SHAPE = 100_000, 5, (128, 64)


def main():
    rng = np.random.default_rng(0)
    scale = np.exp(rng.normal(size=SHAPE) * 0.5 + rng.normal(size=(SHAPE[0], 1))).astype("f")
    frequency = 10 ** rng.uniform(-3, 0, (SHAPE[0], 1))  # Some rows are rare.
    optimizers = [ss.AdamW(state=state, weight_decay=0.0) for state in ("fp32", "int8", "int4")]
    updates, rows = np.zeros((3, *SHAPE), "f"), []
    params = list(updates)
    for report in range(1, REPORTS + 1):
        errors = np.zeros(2)
        for _ in range(STEPS // REPORTS):
            grad = (
                rng.standard_normal(SHAPE, "f") * scale * (rng.random(frequency.shape) < frequency)
            )
            updates[:] = 0
            for optimizer, param in zip(optimizers, params):
                optimizer.step(param, grad)
            errors += np.linalg.norm(updates[1:] - updates[0], axis=(1, 2)) / np.linalg.norm(
                updates[0]
            )
        means = (f"{error / (STEPS // REPORTS):.4f}" for error in errors)
        rows.append((f"{report * STEPS // REPORTS:,}", *means, f"{resident_bytes() / 2**20:.1f}"))
    print(table(("steps", "int8 error", "int4 error", "resident MiB"), rows))


if __name__ == "__main__":
    main()
