"""Learn a pole on a transformers model that the engine has no backbone for, and export it."""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import dlmengine

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
sentences = (Path(__file__).parent / "sentences" / "cooking.txt").read_text().splitlines()
pack = dlmengine.learn(model, tokenizer, "cooking", sentences)

prompt = tokenizer("Yesterday I", return_tensors="pt")
for steer in ({}, "cooking"):
    with dlmengine.Steering(pack, steer).attach(model):
        ids = model.generate(**prompt, max_new_tokens=20, pad_token_id=tokenizer.eos_token_id)
    print(f"{steer or 'unsteered'}: {tokenizer.decode(ids[0])!r}")

pack.save("cooking.gguf")  # for llama.cpp's --control-vector
print(f"Saved vectors for layers {list(dlmengine.Pack.load('cooking.gguf').vectors('cooking'))}.")
