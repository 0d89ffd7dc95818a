"""Train through the edit: a small random network learns to do without a feature that is off."""

import torch
import torch.nn.functional as F
from torch import nn

from dlmengine import Pack, Steering
from dlmengine.sae import SAE

WIDTH = 16

torch.manual_seed(0)
blocks = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))
x = torch.randn(8, 32, WIDTH)
with torch.no_grad():
    target = blocks(x)

# A stand-in for `load_sae(...)`, in which feature j is coordinate j of block 0's output.
sae = SAE(torch.eye(WIDTH), torch.zeros(WIDTH), torch.eye(WIDTH), torch.zeros(WIDTH))
pack = Pack.from_features({0: sae}, {"off": {0: {3: 0}}}, hold=True)

# Only the block below the edit trains, so all of its gradient comes through the edit.
optimizer = torch.optim.Adam(blocks[0].parameters(), lr=0.003)
with Steering(pack, "off").attach(blocks):
    for step in range(101):
        loss = F.mse_loss(blocks(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:3} loss {loss.item():.2e}")
