"""Datasets, their lengths and rows, and which samples make up each iteration."""

from scheduler_service.data.dataset import Dataset
from scheduler_service.data.flags import add_source_arguments, source_from_args
from scheduler_service.data.opening import open_dataset, reopen_dataset
from scheduler_service.data.sampling.batches import Batch, Batches, BatchSpec, Samples
from scheduler_service.data.shard import Row
from scheduler_service.data.source import DatasetRef, DataSource, check_same_data

__all__ = [
    "Batch",
    "BatchSpec",
    "Batches",
    "DataSource",
    "Dataset",
    "DatasetRef",
    "Row",
    "Samples",
    "add_source_arguments",
    "check_same_data",
    "open_dataset",
    "reopen_dataset",
    "source_from_args",
]
