"""Refuses weights that exceed a device's memory, before the operating system kills the process."""

import psutil
import torch

from saeml_schema.errors import SaedbError


def check_device_memory(
    required_bytes: int, device: torch.device, *, operation: str, remedy: str
) -> None:
    is_cuda = device.type == "cuda"
    total_bytes = torch.cuda.mem_get_info(device)[1] if is_cuda else psutil.virtual_memory().total
    if required_bytes > total_bytes:
        raise SaedbError(
            f"{operation} needs {required_bytes / 1e9:,.1f} GB, but {device} has "
            f"{total_bytes / 1e9:,.1f} GB. {remedy}"
        )
