"""The optimizers as subclasses of torch.optim.Optimizer."""

from .optimizer import Optimizer
from .presets import AdamW, AdamW8bit, AdamW4bit, Adam, Adam8bit, Adam4bit, SGD, SGD8bit, RMSprop, RMSprop8bit, Adagrad, Adagrad8bit, Lion, Lion8bit, AdEMAMix, AdEMAMix8bit, LAMB, LAMB8bit, LARS, LARS8bit, Muon, Muon8bit

__all__ = ['AdEMAMix', 'AdEMAMix8bit', 'Adagrad', 'Adagrad8bit', 'Adam', 'Adam4bit', 'Adam8bit', 'AdamW', 'AdamW4bit', 'AdamW8bit', 'LAMB', 'LAMB8bit', 'LARS', 'LARS8bit', 'Lion', 'Lion8bit', 'Muon', 'Muon8bit', 'Optimizer', 'RMSprop', 'RMSprop8bit', 'SGD', 'SGD8bit']
