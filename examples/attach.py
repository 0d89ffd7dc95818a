"""Steer a transformers model toward the sea, with a direction taken from a few sentences."""

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from dlmengine import Pack, Steering

MODEL, LAYERS, STRENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", (14, 16, 18), 0.4
SEA = [
    "The waves broke on the reef as the tide came in.",
    "We sailed across the ocean and watched the whales.",
    "The beach smelled of salt and seaweed.",
]
OTHER = [
    "The bus stopped at the corner as the rain came in.",
    "We walked across the office and watched the clock.",
    "The room smelled of paint and paper.",
]

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@torch.no_grad()
def mean_states(texts: list[str]) -> Tensor:
    """[1 + blocks, width]: entry 0 is the embeddings. The huge first token is left out."""
    runs = [model(**tokenizer(t, return_tensors="pt"), output_hidden_states=True) for t in texts]
    return torch.cat([torch.cat(run.hidden_states)[:, 1:] for run in runs], 1).mean(1)


def answer() -> str:
    chat = [{"role": "user", "content": "Describe a good place to spend a Sunday."}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=32, do_sample=False)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


difference = mean_states(SEA) - mean_states(OTHER)
vectors = {layer: difference[layer + 1] for layer in LAYERS}
steering = Steering(Pack.from_vectors({"sea": vectors}), steer={"sea": STRENGTH})

print(f"unsteered {answer()!r}")
with steering.attach(model):
    print(f"steered   {answer()!r}")
