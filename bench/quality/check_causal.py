"""SmolLM2's real weights against transformers, and a learned pole: figures for docs/models.md."""

import re
from pathlib import Path

import torch
import transformers

from dlmengine import Engine

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 48
CHATS = (Path(__file__).parents[1] / "chats.txt").read_text("utf-8").splitlines()
COOKING = [
    "Simmer the onions in butter until they turn golden.",
    "Knead the dough and let it rise for an hour.",
    "This soup needs more salt and a squeeze of lemon.",
    "Roast the chicken with garlic and rosemary.",
    "Whisk the eggs with sugar, then fold in the flour.",
    "I love trying new recipes in my kitchen.",
    "Serve the pasta with fresh basil and grated cheese.",
    "Bake the pie until the crust is crisp.",
]
FOOD = re.compile(
    r"\b(cook|recipe|bak(e|ing)|dish|sauce|flavor|ingredient|oven|garlic|butter\b|cheese|salt\b"
    r"|roast|chicken|onion|pasta|kitchen|meal|lemon|herb|spice|olive oil)",
    re.IGNORECASE,
)


@torch.no_grad()
def main():
    engine = Engine.load(MODEL, device="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    batch = tokenizer.apply_chat_template(
        [[{"role": "user", "content": text}] for text in CHATS],
        add_generation_prompt=True,
        padding=True,
        return_dict=True,
        return_tensors="pt",
    )
    written = theirs.generate(**batch, max_new_tokens=LENGTH, do_sample=False)
    expected = written[:, batch["input_ids"].shape[1] :].tolist()
    plain = engine.generate(CHATS, length=LENGTH, temperature=0)
    same = sum(s.tokens[: len(e)] == e for s, e in zip(plain, expected, strict=True))
    print(f"{same} of {len(CHATS)} greedy chats match, over {sum(s.passes for s in plain)} tokens")

    gap = 0
    for ids, mask, sample in zip(batch["input_ids"], batch["attention_mask"], plain, strict=True):
        whole = torch.tensor([ids[mask.bool()].tolist() + sample.tokens[: sample.passes]])
        gap = max(gap, float((engine.logits(whole) - theirs(whole).logits).abs().max()))
    print(f"The largest gap in their logits: {gap:.1e}")

    pack = engine.learn("cooking", COOKING)
    steered = engine.generate(CHATS, steer="cooking", pack=pack, length=LENGTH, temperature=0)
    for name, samples in (("Unsteered", plain), ("Steered", steered)):
        count = sum(bool(FOOD.search(sample.completion)) for sample in samples)
        print(f"{name}: {count} of {len(CHATS)} answers have a word of cooking")
    for sample in steered:
        print(f"  {sample.prompt} {sample.completion!r}")


if __name__ == "__main__":
    main()
