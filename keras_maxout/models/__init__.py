"""The factory for maxout MLPs, and the classes that train them."""

from keras_maxout.models.adversarial import Adversarial
from keras_maxout.models.functional import Functional
from keras_maxout.models.mlp import maxout_mlp
from keras_maxout.models.optimizers import FocusingAdamW

__all__ = ["Adversarial", "FocusingAdamW", "Functional", "maxout_mlp"]
