"""Exporting a model to serving formats, and verifying the exported files."""

from keras_maxout.export.exportable_model import ExportableModel
from keras_maxout.export.exporters import FORMATS, export_model
from keras_maxout.export.inference_model import build_inference_model

__all__ = ["FORMATS", "ExportableModel", "build_inference_model", "export_model"]
