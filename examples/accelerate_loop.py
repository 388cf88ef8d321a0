"""Trains a model of one's own in a loop of one's own, under accelerate.

    torchrun --standalone --nproc-per-node 2 examples/accelerate_loop.py

With several GPUs, `accelerate launch examples/accelerate_loop.py` does the same.
"""

from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional as F

import diffpillars
from diffpillars import Batch

EPOCHS = 20


class Counter(diffpillars.Model[None]):
    """Counts a picture's objects. It defines no `forward`, so calling it gives its losses."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 8 * 12, 1)
        )

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        counts = (batch.instances.labels >= 0).sum(dim=1).float()
        return {"count": F.mse_loss(self.net(batch.images - 0.5)[:, 0], counts)}


def main() -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    generated = diffpillars.SyntheticClevr(16, size=(48, 32), samples=1)
    scenes: Any = [generated[i] for i in range(16)]  # traced only once
    counter = Counter()
    loader = torch.utils.data.DataLoader(scenes, 4, shuffle=True, collate_fn=counter.collate)
    optimizer = torch.optim.AdamW(counter.parameters(), lr=3e-3)
    model, optimizer, loader = accelerator.prepare(counter, optimizer, loader)

    for epoch in range(EPOCHS):
        for batch in loader:  # each process gets other scenes
            # Call the wrapped model. `counter.losses` would skip the exchange of gradients.
            losses = model(batch, epoch / EPOCHS)
            optimizer.zero_grad()
            accelerator.backward(sum(losses.values()))
            optimizer.step()
        accelerator.print(f"Epoch {epoch + 1}: loss {losses['count'].item():.3f}")

    weights = torch.cat([p.detach().flatten() for p in counter.parameters()])
    everyones = accelerator.gather(weights[None])
    gap = (everyones - weights).abs().max()
    accelerator.print(f"The weights of {len(everyones)} processes differ by {gap:g}.")
    if accelerator.is_main_process:
        counter.save("runs/counter.safetensors")
    accelerator.end_training()


if __name__ == "__main__":
    main()
