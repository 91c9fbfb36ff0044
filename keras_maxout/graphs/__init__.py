"""Copying a Sequential or functional model with some of its layer calls replaced.

1. `ModelGraph(model)` lists every layer call and its consumers.
2. The caller maps some calls to new layers, for example from `create_resized_layer`.
3. `rebuild_model(model_graph, replacements)` replays the calls on those new layers
   and on copies of all other layers.
"""

from keras_maxout.graphs.channels import (
    get_channel_axis,
    has_column_per_channel,
    make_column_count_config,
)
from keras_maxout.graphs.container_graph import (
    LayerCall,
    has_builtin_method,
    is_container,
    is_graph_model,
)
from keras_maxout.graphs.layer_resizing import (
    apply_constraint,
    can_resize_under_constraint,
    create_resized_layer,
    get_weights_by_name,
)
from keras_maxout.graphs.model_graph import ModelGraph
from keras_maxout.graphs.rebuild import CallReplacements, rebuild_model

__all__ = [
    "CallReplacements",
    "LayerCall",
    "ModelGraph",
    "apply_constraint",
    "can_resize_under_constraint",
    "create_resized_layer",
    "get_channel_axis",
    "get_weights_by_name",
    "has_builtin_method",
    "has_column_per_channel",
    "is_container",
    "is_graph_model",
    "make_column_count_config",
    "rebuild_model",
]
