"""Loading and validating classification data."""

from keras_maxout.datasets.dataset import Dataset
from keras_maxout.datasets.loading import SAMPLE_DATASET_NAME, load_data

__all__ = ["SAMPLE_DATASET_NAME", "Dataset", "load_data"]
