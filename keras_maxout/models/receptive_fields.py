"""The initial receptive fields of the units in an image preset's first layer."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_maxout.layers import Maxout
from keras_maxout.layers.training_marker import TrainingConfig
from keras_maxout.utils.layer_tree import find_layer

# A field decays by a factor of e over this fraction of the features, or the minimum.
_FIELD_SIZE_FRACTION = 0.08
_MIN_FIELD_SIZE = 10


def find_focused_layer(model: keras.Model, config: TrainingConfig) -> Maxout | None:
    """Returns the first `Maxout` if it has receptive fields and a trainable kernel."""
    layer = find_layer(model, Maxout)
    # With LoRA, the kernel is a tensor.
    is_trainable = layer and getattr(layer.kernel, "trainable", False)
    return layer if config.has_receptive_fields and is_trainable else None


def apply_receptive_fields(
    layer: Maxout, features: np.ndarray, image_shape: Sequence[int] | None
) -> None:
    """Multiplies the kernel columns of each unit by its receptive field."""
    index_sets = layer.index_sets
    fields = compute_receptive_fields(features, layer.units, image_shape)
    mask = np.ones(layer.kernel.shape)
    mask[:, index_sets.indices] = np.repeat(fields, index_sets.sizes, axis=1)
    layer.kernel.assign(layer.kernel.numpy() * mask)


def compute_receptive_fields(
    features: np.ndarray, unit_count: int, image_shape: Sequence[int] | None
) -> np.ndarray:
    """Returns a factor for each feature and unit, with a mean square of 1 in a unit.

    Each unit has a center feature, drawn in proportion to its standard deviation. The
    factor decays with a feature's rank by distance from that center: in the image if
    `image_shape` is set, and otherwise by correlation (Coates and Ng,
    "Selecting Receptive Fields in Deep Networks", NeurIPS 2011).
    """
    features = features - features.mean(axis=0)
    stddevs = features.std(axis=0) + np.finfo(features.dtype).tiny
    quantiles = (np.arange(unit_count) + 0.5) / unit_count
    center_indices = np.searchsorted(stddevs.cumsum() / stddevs.sum(), quantiles)
    if image_shape:
        coordinates = np.indices(image_shape)[:2].reshape(2, -1)
        offsets = coordinates[:, :, None] - coordinates[:, None, center_indices]
        distances = (offsets * offsets).sum(axis=0)
    else:
        distances = -(features / stddevs).T @ features[:, center_indices]
    ranks = distances.argsort(axis=0).argsort(axis=0)
    fields = np.exp(-ranks / max(_FIELD_SIZE_FRACTION * len(ranks), _MIN_FIELD_SIZE))
    return fields / np.sqrt((fields * fields).mean(axis=0))
