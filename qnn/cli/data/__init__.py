"""Data as users have it, turned into a model's inputs one batch at a time."""

from qnn.cli.data.dataset import Dataset
from qnn.cli.data.options import DataOptions, add_data_options

__all__ = ["DataOptions", "Dataset", "add_data_options"]
