"""Each built-in rule again, in float64 NumPy. It shares no code with the rules, on purpose."""

import numpy as np

norm = np.linalg.norm


def _adam_terms(g, s, t, h):
    b1, b2 = h["betas"][:2]
    s["m"] = s["m"] + (1 - b1) * (g - s["m"])
    s["v"] = s["v"] + (1 - b2) * (g**2 - s["v"])
    if h.get("amsgrad"):
        s["vmax"] = np.maximum(s["vmax"], s["v"])
    return s["m"] / (1 - b1**t), np.sqrt(s.get("vmax", s["v"]) / (1 - b2**t)) + h["eps"]


def _heavy_ball(g, s, t, h):
    if not h["momentum"]:
        return g
    s["m"] = g if t == 1 else h["momentum"] * s["m"] + (1 - h["dampening"]) * g
    return g + h["momentum"] * s["m"] if h["nesterov"] else s["m"]


# Each of these updates the state `s`, and returns what is subtracted from `p` per unit of lr.


def adamw(p, g, s, t, h):
    return np.divide(*_adam_terms(g, s, t, h)) + h["weight_decay"] * p


def adam(p, g, s, t, h):
    return np.divide(*_adam_terms(g + h["weight_decay"] * p, s, t, h))


def sgd(p, g, s, t, h):
    return _heavy_ball(g + h["weight_decay"] * p, s, t, h)


def rmsprop(p, g, s, t, h):
    g, a = g + h["weight_decay"] * p, h["alpha"]
    mean = s.get("mean", 0)
    square = a * (s["v"] + mean**2) + (1 - a) * g**2
    if h["centered"]:
        mean = s["mean"] = a * mean + (1 - a) * g
    s["v"] = square - mean**2
    step = g / (np.sqrt(s["v"]) + h["eps"])
    if h["momentum"]:
        step = s["m"] = h["momentum"] * s["m"] + step
    return step


def adagrad(p, g, s, t, h):
    g = g + h["weight_decay"] * p
    s["sum"] = s["sum"] + g**2
    scale = np.sqrt(s["sum"] + h["initial_accumulator_value"]) + h["eps"]
    return g / scale / (1 + (t - 1) * h["lr_decay"])


def lion(p, g, s, t, h):
    b1, b2 = h["betas"]
    step = np.sign(g + b1 * (s["m"] - g))
    s["m"] = g + b2 * (s["m"] - g)
    return step + h["weight_decay"] * p


def ademamix(p, g, s, t, h):
    alpha, (b1, _, b3) = h["alpha"], h["betas"]
    if h["t_alpha"]:
        alpha = min(alpha, t * alpha / h["t_alpha"])
    if h["t_beta3"]:
        lives = np.log(0.5) / np.log([b1, b3])
        b3 = 0.5 ** (1 / np.interp(t, [0, h["t_beta3"]], lives))
    m, scale = _adam_terms(g, s, t, h)
    s["slow"] = b3 * s["slow"] + (1 - b3) * g
    return (m + alpha * s["slow"]) / scale + h["weight_decay"] * p


def lamb(p, g, s, t, h):
    step = adamw(p, g, s, t, h)
    return step * (norm(p) / norm(step) if norm(p) and norm(step) else 1)


def lars(p, g, s, t, h):
    g = g + h["weight_decay"] * p
    trust = h["trust_coefficient"] * norm(p) / norm(g) if norm(p) and norm(g) else 1
    return _heavy_ball(trust * g, s, t, h)


def muon(p, g, s, t, h):
    """Newton–Schulz is a polynomial in the singular values, so this applies it to them."""
    s["m"] = g + h["momentum"] * (s["m"] - g)
    x = g + h["momentum"] * (s["m"] - g) if h["nesterov"] else s["m"]
    left, values, right = np.linalg.svd(x / max(norm(x), h["eps"]), full_matrices=False)
    a, b, c = h["ns_coefficients"]
    for _ in range(h["ns_steps"]):
        values = a * values + b * values**3 + c * values**5
    return (left * values) @ right * max(1, p.shape[0] / p.shape[1]) ** 0.5 + h["weight_decay"] * p


RULES = {
    f.__name__: f for f in (adamw, adam, sgd, rmsprop, adagrad, lion, ademamix, lamb, lars, muon)
}


def step(rule, p, g, state, t, h):
    """The parameter and the state after step number `t`."""
    state = dict(state)
    return p - h["lr"] * RULES[rule](p, -g if h.get("maximize") else g, state, t, h), state


def trained(p, grads, **options):
    """The parameter after AdamW has taken each gradient in turn."""
    h = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2, **options}
    p, state = np.float64(p), {"m": 0.0, "v": 0.0}
    for t, g in enumerate(grads, 1):
        p, state = step("adamw", p, np.float64(g), state, t, h)
    return p
