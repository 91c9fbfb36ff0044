"""Maxout for Keras 3: a max over arbitrary index sets.

The modules form three tiers, and each tier imports only from those listed before it:

- Core: `index_sets`, `ops`, `initializers`, `constraints`, `layers`, `export` and
  `models`.
- Tools for any model: `inspection`, `graphs`, `plots`, `pruning`, `conversion` and
  `constructions`.
- Baseline classifiers: `datasets`, `recipes` and `runs`.
"""

from keras_maxout import constructions, plots, recipes, runs
from keras_maxout._version import __version__ as __version__
from keras_maxout.constraints import MaxNorm
from keras_maxout.conversion import from_relu
from keras_maxout.datasets import Dataset, load_data
from keras_maxout.index_sets import IndexSets
from keras_maxout.initializers import MaxoutNormal
from keras_maxout.inspection import PieceUsageLogger, piece_usage
from keras_maxout.layers import (
    HashedDropout,
    HashedNoise,
    Maxout,
    MaxoutActivation,
    MaxoutConv1D,
    MaxoutConv2D,
    MaxoutPooling,
    PrincipalComponents,
    RandomDistortion,
    RangeScaling,
    RobustScaling,
)
from keras_maxout.models import Adversarial, maxout_mlp
from keras_maxout.pruning import prune
from keras_maxout.runs import predict, train

__all__ = [
    "Adversarial",
    "Dataset",
    "HashedDropout",
    "HashedNoise",
    "IndexSets",
    "MaxNorm",
    "Maxout",
    "MaxoutActivation",
    "MaxoutConv1D",
    "MaxoutConv2D",
    "MaxoutNormal",
    "MaxoutPooling",
    "PieceUsageLogger",
    "PrincipalComponents",
    "RandomDistortion",
    "RangeScaling",
    "RobustScaling",
    "constructions",
    "from_relu",
    "load_data",
    "maxout_mlp",
    "piece_usage",
    "plots",
    "predict",
    "prune",
    "recipes",
    "runs",
    "train",
]
