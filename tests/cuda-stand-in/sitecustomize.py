"""Makes the stand-in torch's accelerator. Python runs this as it starts, if it is on PYTHONPATH."""

import ctypes
import types
from pathlib import Path

import torch

library = ctypes.CDLL(str(Path(__file__).with_name("libstand_in.so")))
module = types.ModuleType("standin")
vars(module).update(
    # Until torch has called this, `synchronize` does nothing.
    _lazy_init=lambda: None,
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 2,
    current_device=library.stand_in_device,
    manual_seed=lambda seed: library.stand_in_seed(ctypes.c_uint64(seed)),
    get_amp_supported_dtype=lambda: [torch.bfloat16],
)
torch.utils.rename_privateuse1_backend(module.__name__)
torch._register_device_module(module.__name__, module)
