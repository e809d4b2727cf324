"""The torch optimizers by name. Each is a rule and a default format."""

from ..core import rules
from .optimizer import Optimizer


class AdamW(Optimizer):
    """Adam with decoupled weight decay, as torch.optim.AdamW."""

    rule = rules.ADAMW


class AdamW8bit(AdamW):
    default_state = "int8"


class AdamW4bit(AdamW):
    default_state = "int4"


class Adam(Optimizer):
    """Adam with weight decay added to the gradient, as torch.optim.Adam."""

    rule = rules.ADAM


class Adam8bit(Adam):
    default_state = "int8"


class Adam4bit(Adam):
    default_state = "int4"


class SGD(Optimizer):
    """Gradient descent with optional momentum, as torch.optim.SGD."""

    rule = rules.SGD


class SGD8bit(SGD):
    default_state = "int8"


class RMSprop(Optimizer):
    """As torch.optim.RMSprop."""

    rule = rules.RMSPROP


class RMSprop8bit(RMSprop):
    default_state = "int8"


class Adagrad(Optimizer):
    """As torch.optim.Adagrad."""

    rule = rules.ADAGRAD


class Adagrad8bit(Adagrad):
    default_state = "int8"


class Lion(Optimizer):
    """Steps by the sign of a momentum."""

    rule = rules.LION


class Lion8bit(Lion):
    default_state = "int8"


class AdEMAMix(Optimizer):
    """AdamW with a second, slow momentum."""

    rule = rules.ADEMAMIX


class AdEMAMix8bit(AdEMAMix):
    default_state = "int8"


class LAMB(Optimizer):
    """Adam with each tensor's update scaled to its weights."""

    rule = rules.LAMB


class LAMB8bit(LAMB):
    default_state = "int8"


class LARS(Optimizer):
    """SGD with each tensor's gradient scaled to its weights."""

    rule = rules.LARS


class LARS8bit(LARS):
    default_state = "int8"


class Muon(Optimizer):
    """Orthogonalised momentum for matrices, as torch.optim.Muon."""

    rule = rules.MUON


class Muon8bit(Muon):
    default_state = "int8"
