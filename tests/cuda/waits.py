from contextlib import contextmanager

import torch


@contextmanager
def forbidding_waits():
    """Anything that makes the host wait for the device raises."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
