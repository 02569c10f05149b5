"""The model families, and what a Hugging Face folder says about its model. Nothing here imports torch."""

from miles.models.folder import fetch_model, find_model, find_shape, read_model_spec
from miles.models.hf_config import serving_problems
from miles.models.spec import ModelSpec

__all__ = ["ModelSpec", "fetch_model", "find_model", "find_shape", "read_model_spec", "serving_problems"]
