"""What `tune` tries for each entry of the tables. `tables.py` says how entries are named."""

Choice = str | list[int]

MOST = 4  # candidates for one entry, with its default

# Each is in the order of the fields of the `Config` that reads it. A name without bits serves both.
TILES = {
    # Rows, step, warps and stages.
    "attention_fwd 16-bit": [[128, 64, 4, 3], [128, 64, 8, 3], [64, 64, 4, 3], [128, 32, 4, 2]],
    "attention_bwd_q 16-bit": [[128, 64, 8, 3], [128, 32, 4, 3], [64, 64, 4, 3], [64, 32, 4, 2]],
    "attention_bwd_kv 16-bit": [[64, 64, 4, 3], [64, 32, 4, 3], [128, 32, 8, 3], [128, 64, 8, 2]],
    "attention_bwd_one_pass 16-bit": [[128, 32, 4, 2], [128, 32, 8, 2], [64, 32, 4, 2]],
    "attention_fwd 32-bit": [[64, 32, 4, 2], [64, 64, 4, 2], [32, 32, 4, 2], [64, 16, 4, 2]],
    "attention_bwd_q 32-bit": [[64, 32, 4, 2], [32, 32, 4, 2], [64, 16, 4, 2]],
    "attention_bwd_kv 32-bit": [[64, 32, 4, 2], [32, 32, 4, 2], [64, 16, 4, 2]],
    "attention_bwd_one_pass 32-bit": [[64, 32, 4, 2], [64, 16, 4, 2], [32, 32, 4, 2]],
    # Values in a tile, warps, stages and programs.
    "norm": [[4096, 8, 1, 2048], [2048, 4, 3, 1024], [2048, 4, 1, 512], [1024, 4, 3, 2048]],
    # Cells across and down, channels, warps, stages and registers.
    "to_voxel_fwd 16-bit": [[4, 4, 64, 1, 1, 255], [8, 4, 64, 4, 1, 128], [8, 8, 64, 4, 1, 255]],
    "to_voxel_fwd 32-bit": [[8, 4, 32, 2, 1, 255], [8, 4, 32, 4, 1, 128], [8, 8, 32, 4, 1, 255]],
    "to_bev_fwd 16-bit": [[16, 8, 64, 4, 1, 255], [8, 8, 64, 4, 1, 255], [8, 8, 32, 4, 1, 128]],
    "to_bev_fwd 32-bit": [[16, 8, 16, 4, 1, 255], [8, 8, 16, 4, 1, 255], [8, 8, 32, 4, 1, 255]],
    "scatter_bwd 16-bit": [[8, 4, 64, 1, 1, 255], [8, 4, 64, 2, 1, 255], [8, 4, 32, 1, 1, 255]],
    "scatter_bwd 32-bit": [[8, 4, 32, 2, 1, 255], [4, 4, 16, 2, 1, 255], [4, 4, 32, 1, 1, 255]],
    "to_bev_bwd_weight 16-bit": [
        [8, 8, 64, 4, 1, 168],
        [8, 8, 64, 4, 1, 255],
        [8, 8, 64, 8, 1, 128],
    ],
    "to_bev_bwd_weight 32-bit": [[8, 4, 32, 4, 1, 168], [8, 8, 32, 8, 1, 128]],
    "collapse_fwd": [[64, 1, 64, 4, 3, 255], [128, 1, 32, 8, 3, 255], [32, 1, 32, 4, 3, 255]],
    "collapse_bwd": [[64, 1, 64, 4, 1, 255], [128, 1, 64, 8, 1, 255], [32, 1, 32, 4, 1, 255]],
    "collapse_bwd_weight": [[64, 1, 64, 8, 3, 255], [64, 1, 32, 4, 1, 255]],
    # Pixels, channels, outputs, warps and stages.
    "conv_fwd 16-bit": [[64, 64, 128, 4, 2], [64, 32, 256, 8, 3], [128, 32, 128, 8, 2]],
    "conv_fwd 32-bit": [[64, 16, 256, 8, 2], [64, 32, 64, 4, 2], [32, 32, 128, 4, 2]],
    "conv_bwd_inputs": [[64, 32, 64, 4, 2], [32, 64, 64, 4, 2], [32, 32, 32, 4, 2]],
    "conv_bwd_weight 16-bit": [[32, 64, 256, 8, 2], [64, 64, 128, 8, 2], [32, 64, 128, 4, 2]],
    "conv_bwd_weight 32-bit": [[32, 32, 128, 4, 2], [16, 64, 256, 8, 2]],
}


def candidates(entry: str, default: Choice) -> list[Choice]:
    """Returns the default, and then the others. The deterministic kernels have no others."""
    subject, bits, *_ = entry.split()
    others: list[Choice]
    if subject.startswith("plain_attention"):
        others = ["ours", "sdpa"]
    elif subject == "bev_pool":
        others = ["columns", "slabs"]
    elif isinstance(default, str):
        others = ["cuda", "triton"]
    else:
        tiles = TILES.get(f"{subject} {bits}") or TILES.get(subject, [])
        # Attention's last field sets the precision of its products, which tuning never changes.
        others = [[*sizes, *default[len(sizes) :]] for sizes in tiles]
    return [default, *(choice for choice in others if choice != default)][:MOST]
