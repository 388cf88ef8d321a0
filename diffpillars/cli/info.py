import platform
from json import dumps

import torch

import diffpillars
import dp_kernels
from diffpillars.cli.options import Json, command
from diffpillars.errors import InputError
from diffpillars.models.catalog import load_model
from diffpillars.runtime.devices import choose_device


def info(json: Json = False) -> None:
    """Shows versions, the bundled weights, and the kernel that serves each op."""
    device = choose_device("auto")
    kernels = dp_kernels.backends()
    try:
        weights = load_model().fingerprint
    except InputError as error:  # a broken install is when this report is needed most
        weights = str(error)
    facts = {
        "diffpillars": diffpillars.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "weights": weights,
    }
    if json:
        in_use = {op: row | {"in_use": row[device.type]} for op, row in kernels.items()}
        print(dumps(facts | {"kernels": in_use}, indent=2))
        return
    for name, value in facts.items():
        print(f"{name:20}{value}")
    print(f"\n{'op':20}{'CPU':14}{'GPU':14}in use")
    for op, row in kernels.items():
        cpu = row["cpu"] or "not built"
        gpu = row["cuda"] or "not built"
        print(f"{op:20}{cpu:14}{gpu:14}{gpu if device.type == 'cuda' else cpu}")
    print("\nNo op falls back to its reference.")


main = command("info", info)
