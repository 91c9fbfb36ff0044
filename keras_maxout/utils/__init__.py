"""Helpers that are not specific to maxout: types, validation, errors, layer trees."""
