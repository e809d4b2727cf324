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


def _cautious(step, g, h):
    agrees = step * g > 0
    return step * agrees / max(np.mean(agrees), 1e-3) if h.get("cautious") else step


def _decay(p, g, h):
    """The part of weight decay that is added to the step, and the gradient with the other part."""
    decay = h["weight_decay"] * p
    return (decay, g) if h["decoupled_weight_decay"] else (0, g + decay)


def _rms(x):
    return norm(np.ravel(x)) / np.sqrt(np.size(x))


# Each of these updates the state `s`, and returns what is subtracted from `p` per unit of lr.


def adamw(p, g, s, t, h):
    return _cautious(np.divide(*_adam_terms(g, s, t, h)), g, h) + h["weight_decay"] * p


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
    step = _cautious(np.sign(g + b1 * (s["m"] - g)), g, h)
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


def nadam(p, g, s, t, h):
    (decay, g), b1 = _decay(p, g, h), h["betas"][0]
    _, scale = _adam_terms(g, s, t, h)
    mu, after = (b1 * (1 - 0.5 * 0.96 ** (i * h["momentum_decay"])) for i in (t, t + 1))
    s["product"] = mu * (s["product"] if t > 1 else np.ones_like(g))
    return (
        g * (1 - mu) / (1 - s["product"]) + s["m"] * after / (1 - s["product"] * after)
    ) / scale + decay


def radam(p, g, s, t, h):
    (decay, g), b2 = _decay(p, g, h), h["betas"][1]
    m, _ = _adam_terms(g, s, t, h)
    limit = 2 / (1 - b2) - 1
    rho = limit - 2 * t * b2**t / (1 - b2**t)
    if rho <= 5:
        return m + decay
    r = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)) ** 0.5
    return m * r * (1 - b2**t) ** 0.5 / (np.sqrt(s["v"]) + h["eps"]) + decay


def adamax(p, g, s, t, h):
    g, (b1, b2) = g + h["weight_decay"] * p, h["betas"]
    s["m"] = g + b1 * (s["m"] - g)
    u = np.maximum(b2 * np.sqrt(s["v"]), np.abs(g) + h["eps"])
    s["v"] = u**2
    return s["m"] / (1 - b1**t) / u


def adadelta(p, g, s, t, h):
    g, rho = g + h["weight_decay"] * p, h["rho"]
    s["v"] = rho * s["v"] + (1 - rho) * g**2
    step = g * np.sqrt((s["u"] + h["eps"]) / (s["v"] + h["eps"]))
    s["u"] = rho * s["u"] + (1 - rho) * step**2
    return step


def adafactor(p, g, s, t, h):
    """For matrices, with a number for eps[0]."""
    weight, (least, least_rms) = t ** h["beta2_decay"], h["eps"]
    for name, axis in (("row", -1), ("column", -2)):
        s[name] = s[name] + weight * (np.mean(g**2, axis, keepdims=True) - s[name])
    s["total"] = np.mean(s["row"], -2, keepdims=True)
    variance = s["row"] @ s["column"] / np.maximum(s["total"], least)
    step = g / np.maximum(np.sqrt(variance), least)
    lr = min(h["lr"], t**-0.5) if h["relative_step"] else h["lr"]
    lr *= max(least_rms, _rms(p)) if h["scale_parameter"] else 1
    step = lr * step / max(1, _rms(step) / h["d"])
    if h["momentum"]:
        step = s["m"] = step + h["momentum"] * (s["m"] - step)
    return step / h["lr"] + h["weight_decay"] * p


def schedule_free_adamw(p, g, s, t, h):
    """From the paper's three sequences, for a constant `lr`."""
    b1, b2 = h["betas"]
    z = p + s["lead"]
    x = (p - (1 - b1) * z) / b1
    s["v"] = b2 * s["v"] + (1 - b2) * g**2
    lr = h["lr"] * min(1, t / max(1, h["warmup_steps"]))
    z = z - lr * (g / (np.sqrt(s["v"] / (1 - b2**t)) + h["eps"]) + h["weight_decay"] * p)
    earlier = s["count"] * s["peak"] * (t - 1) ** h["r"]
    s["peak"] = np.maximum(s["peak"], np.full_like(g, lr ** h["weight_lr_power"]))
    s["count"] = 1 + earlier / (s["peak"] * t ** h["r"])
    x = (1 - 1 / s["count"]) * x + z / s["count"]
    s["lead"] = b1 * (z - x)
    return (p - (b1 * x + (1 - b1) * z)) / h["lr"]


_ALL = (
    adamw, adam, sgd, rmsprop, adagrad, lion, ademamix, lamb, lars, muon, nadam, radam, adamax,
    adadelta, adafactor, schedule_free_adamw,
)  # fmt: skip
RULES = {rule.__name__: rule for rule in _ALL}


def step(rule, p, g, state, t, h):
    """The parameter and the state after step number `t`."""
    state = dict(state)
    return p - h["lr"] * RULES[rule](p, -g if h.get("maximize") else g, state, t, h), state


def initial_state(h):
    """The state of any rule before its first step."""
    names = ["m", "v", "u", "slow", "sum", "lead", "peak", "count", "row", "column"]
    return dict.fromkeys([*names, *["vmax"] * h.get("amsgrad", False)], 0.0)


def trained(p, grads, **options):
    """The parameter after AdamW has taken each gradient in turn."""
    h = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2, **options}
    p, state = np.float64(p), {"m": 0.0, "v": 0.0}
    for t, g in enumerate(grads, 1):
        p, state = step("adamw", p, np.float64(g), state, t, h)
    return p
