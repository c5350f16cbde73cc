"""Make any registration network diffeomorphic: `MovingMesh` turns its output into a field and its inverse."""

import torch
from torch import nn

from mmkernels import MovingMesh, count_folds, warp
from mmreg.phantom import Phantom

phantom = Phantom((48, 48), noise=0.02)  # in place of your data: (B, 1, *grid) in about [0, 1]
fixed, moving = (torch.tensor(phantom.image(frame))[None, None] for frame in (0, phantom.es_frame))

torch.manual_seed(0)
mesh = MovingMesh(spacing=phantom.spacing)
network = nn.Sequential(
    nn.Conv2d(2, 16, 5, padding=2),
    nn.ReLU(),
    nn.Conv2d(16, 16, 5, padding=4, dilation=2),
    nn.ReLU(),
    nn.Conv2d(16, mesh.channels(2), 3, padding=1),
)
optimizer = torch.optim.Adam(network.parameters(), 3e-3)

losses = []
for _ in range(100):
    forward, inverse = mesh(network(torch.cat([fixed, moving], 1)))
    loss = (warp(moving, forward) - fixed).square().mean() + (warp(fixed, inverse) - moving).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

fold_count = count_folds(torch.cat([forward, inverse])).sum().item()
print(f"loss {losses[0]:.4f} to {losses[-1]:.4f}, {fold_count} folded cells")
