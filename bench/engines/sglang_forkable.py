"""Imports SGLang so that forks of this process can use the GPU, and makes SGLang fork its own processes too.

A process that has initialised CUDA cannot pass it on to a fork. SGLang would initialise it to read the GPU's
properties, so a short-lived fork reads those. Import this before anything that uses CUDA.
"""

import functools
import importlib
import multiprocessing
import os
from types import SimpleNamespace
from typing import Any

import torch

MODULES = (
    "launch_server",
    "benchmark.model_batch",
    "benchmark.server_traffic",
    "srt.entrypoints.http_server",
    "srt.layers.attention.flashattention_backend",
    "srt.managers.tp_worker",
    "srt.models.registry",
)

_real_properties = torch.cuda.get_device_properties
_real_current_device = torch.cuda.current_device
_real_set_start_method = multiprocessing.set_start_method


@functools.cache
def _properties_from_a_fork() -> SimpleNamespace:
    """Those of the first GPU. SGLang's ranks need equal ones."""
    reader, writer = multiprocessing.Pipe(duplex=False)

    def send() -> None:
        torch.cuda.get_device_properties = _real_properties  # initialising CUDA calls it
        found = _real_properties(0)
        fields = {name: getattr(found, name) for name in dir(found) if not name.startswith("_")}
        writer.send({name: value for name, value in fields.items() if isinstance(value, int | str)})

    process = multiprocessing.get_context("fork").Process(target=send)
    process.start()
    writer.close()
    process.join()
    return SimpleNamespace(**reader.recv())


def _properties(device: Any = None) -> Any:
    return _real_properties(device) if torch.cuda.is_initialized() else _properties_from_a_fork()


os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # for torch.cuda.is_available()
torch.cuda.get_device_properties = _properties
torch.cuda.current_device = lambda: _real_current_device() if torch.cuda.is_initialized() else 0
multiprocessing.set_start_method = lambda *args, **kwargs: _real_set_start_method("fork", force=True)
for module in MODULES:
    importlib.import_module(f"sglang.{module}")
