"""`Steering` inside a model of your own: here a small autoregressive one, with random weights."""

import torch
from torch import Tensor, nn

from dlmengine import Pack, Steering
from dlmengine.sae import SAE

WIDTH, VOCABULARY, FEATURES, STEPS, TEMPERATURE = 32, 50, 128, 10, 0.3


class Model(nn.Module):
    def __init__(self, steering: Steering) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True) for _ in range(3)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.steering = steering

    def forward(self, ids: Tensor) -> Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        hidden = self.embedding(ids)
        for layer, block in enumerate(self.blocks):
            hidden = block(hidden, causal)
            hidden = self.steering(hidden, layer)  # the one line that steering adds
        return self.head(hidden)


@torch.no_grad()
def generate(model: Model) -> list[int]:
    torch.manual_seed(1)
    ids = torch.tensor([[0]])
    for step in range(STEPS):
        model.steering.set_step(step)
        token = (model(ids)[:, -1] / TEMPERATURE).softmax(-1).multinomial(1)
        ids = torch.cat([ids, token], 1)
    return ids[0, 1:].tolist()


torch.manual_seed(0)
# A stand-in for `load_sae(...)` of an SAE trained on the output of this model's block 1.
directions = torch.randn(FEATURES, WIDTH) / WIDTH**0.5
sae = SAE(directions, torch.zeros(FEATURES), directions, torch.zeros(WIDTH))
pack = Pack.from_features({1: sae}, {"mine": {1: {7: 2.0, 21: -1.0}}})
model = Model(Steering(pack, steps=STEPS)).eval()

print("unsteered  ", generate(model))
model.steering.update(steer={"mine": 10})
print("steered    ", generate(model))
model.steering.update(schedule=[0, 1])
print("second half", generate(model))
