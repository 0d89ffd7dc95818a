"""What the tests share: tiny checkpoints, random SAEs and packs, and the edit done the slow way."""

import json
import shutil
import string
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers

from dlmengine import Pack, Request
from dlmengine.loading.backbone import dry_run
from dlmengine.loading.recipe import load_recipe
from dlmengine.sae import SAE
from dlmengine.steering import op
from dlmengine.steering.records import Calibration, Pole

DATA = Path(__file__).parent / "data"
ROOT = Path(__file__).parent.parent
PAPER_MODELS = ("mdlm", "sedd", "llada", "dream")
MODELS = ("roberta", *PAPER_MODELS)
POLES = {
    "sentiment": ("positive", "negative"),
    "topic": ("sports", "business"),
    "style": ("formal", "informal"),
}
# Every tiny checkpoint has this width and these blocks.
WIDTH, LAYERS = 32, (0, 1, 2)

TINY_ROBERTA = {
    "model_type": "roberta",
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": len(LAYERS),
    "num_attention_heads": 4,
    "vocab_size": 96,
    "max_position_embeddings": 130,
    "type_vocab_size": 1,
    "layer_norm_eps": 1e-5,
}
CHAT_TEMPLATE = "{% for m in messages %}({{ m.content }}){% endfor %}:"
GREEK_AND_CYRILLIC = "".join(map(chr, [*range(0x3B1, 0x3CA), *range(0x430, 0x450)]))

# Every sampler, and every keyword that changes what a step computes.
SETTINGS = [
    ("roberta", {}),
    ("roberta", {"steps": 5, "lookahead": 0, "guidance": 1, "positions": "generated"}),
    ("roberta", {"sampler": "ancestral", "steps": 6}),
    ("mdlm", {"steps": 9, "positions": "masked"}),
    ("mdlm", {"sampler": "confidence", "steps": 4, "order": "margin", "top_k": 5}),
    ("sedd", {"steps": 9}),
    ("sedd", {"steps": 3, "top_p": 0.9, "top_k": 9, "guidance": 0.5}),
    ("llada", {"steps": 6, "block": 4, "guidance": 1, "eos_last": True}),
    ("llada", {"steps": 5, "order": "random", "ban_eos": True, "temperature": 0}),
    ("dream", {"steps": 7, "top_p": 0.95, "order_temperature": 0.1}),
    ("dream", {"steps": 5, "order": "max_prob", "block": 5, "lookahead": 2}),
    ("dream", {"sampler": "ancestral", "steps": 4}),
    ("roberta", {"cache": "dual", "guidance": 1}),
    ("roberta", {"cache": "prefix", "threshold": 0.1, "early_stop": True}),
    ("sedd", {"sampler": "confidence", "cache": "dual", "block": 3}),
    ("llada", {"cache": "prefix", "block": 4, "factor": 3, "stop": ["e", "1"]}),
    ("dream", {"cache": "dual", "block": 5, "steps": 9, "guidance": 0.5}),
    ("dream", {"cache": "prefix", "block": 4, "threshold": 0.3, "positions": "masked"}),
]


def mixed_requests():
    """Rows that differ in all that a row can set, for `random_pack`."""
    return [
        Request("a long prompt", {"sports": 2}, seed=1, length=9),
        Request("", {}, seed=2, length=14),
        Request([5, 9], {"negative": 3, "formal": 1}, "adaptive", seed=3, length=1),
        Request("a[MASK*3]b[MASK]", "business", [0, 1, 2], seed=4),
        Request("ab", {"positive": 1, "informal": 4}, "uniform+e", seed=5, length=7),
    ]


def random_sae(width=WIDTH, features=64, seed=0, **fields):
    """Unit decoder rows. `fields` are the SAE's own: layer, k, threshold, normalization."""
    generator = torch.Generator().manual_seed(seed)
    w_enc, w_dec = torch.randn(2, features, width, generator=generator)
    b_enc, b_dec = (torch.randn(n, generator=generator) / 4 for n in (features, width))
    return SAE(w_enc / width**0.5, b_enc, w_dec / w_dec.norm(dim=1, keepdim=True), b_dec, **fields)


def random_saes(width=WIDTH, layers=LAYERS, features=64, seed=0, **fields):
    """The SAEs that `random_pack` selects from, given the same arguments."""
    return {n: random_sae(width, features, 100 * seed + n, layer=n, **fields) for n in layers}


def random_pack(
    width=WIDTH, layers=LAYERS, features=64, seed=0, selected=8, gate="relu", poles=POLES, **fields
):
    """A pack for any model, with `selected` features of either sign for each attribute and layer.

    The nth pole has block fractions, the recommended strength n + 1 (n + 2 under adaptive), and an
    α* of half that.
    """
    generator = torch.Generator().manual_seed(seed)

    def shifts():
        ids = torch.randperm(features, generator=generator)[:selected].tolist()
        return dict(zip(ids, torch.randn(selected, generator=generator).tolist(), strict=True))

    def pole(name):
        n = [each for pair in poles.values() for each in pair].index(name)
        return Pole(
            name=name,
            fractions={at: (torch.rand(4, generator=generator) + 0.1).tolist() for at in layers},
            calibration={
                mode: Calibration(recommended=size, alpha_star=size / 2, confidence=0.9)
                for mode, size in (("uniform", n + 1), ("adaptive", n + 2))
            },
        )

    saes = random_saes(width, layers, features, seed, **fields)
    pack = Pack.from_features(saes, {name: {n: shifts() for n in layers} for name in poles}, gate)
    attributes = {
        name: replace(attribute, poles=[pole(each) for each in poles[name]])
        for name, attribute in pack.attributes.items()
    }
    return replace(pack, attributes=attributes)


def plain_hooks(blocks, edits):
    """A context, from {layer: function of the states}. Blocks of transformers 4 return tuples."""
    hooks = ExitStack()
    for layer, edit in edits.items():

        def hook(block, arguments, out, edit=edit):
            return (edit(out[0]), *out[1:]) if isinstance(out, tuple) else edit(out)

        hooks.enter_context(blocks[layer].register_forward_hook(hook))
    return hooks


def dense_shift(pack, sae, layer, steer):
    """Σ α δ over the whole dictionary, for `steer` as {pole: strength}."""
    shift = torch.zeros(sae.features)
    ids = [feature for _, feature in pack.layers[layer].features]
    for attribute in pack.attributes.values():
        for sign, pole in zip((1, -1), attribute.poles, strict=False):
            shift[ids] += sign * steer.get(pole.name, 0) * attribute.delta[layer]
    return shift


def whole_dictionary_edit(x, sae, shift, gate="relu"):
    """The paper's hook, in float64: encode, shift, clamp, decode, and add back the SAE's error.

    It shares no code with the engine, and covers SAEs that do not normalise their input.
    """
    states, w_enc, b_enc, w_dec, b_dec = (
        t.double() for t in (x, sae.w_enc, sae.b_enc, sae.w_dec, sae.b_dec)
    )
    h = (states @ w_enc.T + b_enc).relu()
    if gate == "native" and sae.k is not None:
        h = h * (h >= h.topk(sae.k).values[..., -1:])
    if gate == "native" and sae.threshold is not None:
        h = h * (h > sae.threshold)
    shifted = h + shift if gate == "linear" else (h + shift).relu()
    error = states - (h @ w_dec + b_dec)
    return (shifted @ w_dec + b_dec + error).to(x.dtype)


class OpCase:
    """Random arguments for the op: strengths of both signs, and attributes that share features."""

    def __init__(
        self,
        shape,
        dtype=torch.float32,
        selected=13,
        attributes=3,
        gate="relu",
        masked=False,
        scaled=False,
        seed=0,
    ):
        generator = torch.Generator().manual_seed(seed)
        batch, length, width = shape

        def noise(*size):
            return torch.randn(size, generator=generator)

        self.gate, self.sae = gate, random_sae(width, selected + 20, seed + 1, k=8)
        self.ids = torch.randperm(self.sae.features, generator=generator)[:selected]
        self.x, self.alpha = noise(*shape).to(dtype), noise(3, 4, 2, attributes)
        self.row, self.step = torch.randint(3, (2, batch), generator=generator)
        self.delta = noise(attributes, selected) * (noise(attributes, selected) > -0.5)
        self.w_enc, self.b_enc, self.w_dec = (
            t[self.ids] for t in (self.sae.w_enc, self.sae.b_enc, self.sae.w_dec)
        )
        self.mask = noise(batch, length) > -0.5 if masked else None
        self.h = self.sae.encode(self.x)[..., self.ids] if gate == "native" else None
        self.scale = noise(batch, length).abs() if scaled else None

    @property
    def arguments(self):
        """All but x."""
        weights = self.delta, self.w_enc, self.b_enc, self.w_dec
        optional = self.mask, self.h, self.scale
        return self.alpha, self.row, self.step, 1, *weights, self.gate != "linear", *optional

    def run(self, device="cpu"):
        x = self.x.to(device, copy=True)
        op.steer_(x, *(a.to(device) if torch.is_tensor(a) else a for a in self.arguments))
        return x.cpu()

    def check(self, result):
        """Allow one rounding to the dtype, and float32's error in the sums."""
        x = self.x.double()
        shift = torch.zeros(len(x), 1, self.sae.features)
        shift[:, 0, self.ids] = self.alpha[self.row, self.step, 1] @ self.delta
        change = whole_dictionary_edit(x, self.sae, shift, self.gate) - x
        for factor in (self.mask, self.scale):
            change = change if factor is None else change * factor[..., None]
        rounding = torch.finfo(self.x.dtype).eps / 2
        torch.testing.assert_close(result.double(), x + change, rtol=rounding, atol=5e-5)


def write_random_checkpoint(folder, config, seed=0):
    """A folder in the hub's layout, with every parameter random."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in dry_run(config)[1].shapes.items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 2:
            tensors[name] = noise * 1.5 / shape[1] ** 0.5
        else:
            tensors[name] = noise / 10 + name.endswith("weight")
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def copy_checkpoint(source, folder, **config):
    """A copy that a test may change, with `config` laid over its config.json."""
    shutil.copytree(source, folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def add_tokenizer(folder, chat_template=None, prompt_format="plain"):
    """One token for each character, in lower case. Any other character reads as "?".

    With a template, the config gets `prompt_format`, unless the folder has a published name.
    """
    config = json.loads((folder / "config.json").read_text())
    spec = dry_run(config)[0].spec
    if chat_template and load_recipe(spec.family).is_chat_model(folder.name) is None:
        config = {"dlmengine_prompt_format": prompt_format} | config
        (folder / "config.json").write_text(json.dumps(config))
    special = {i: f"<|{i}|>" for i in sorted({*spec.barred_ids, *spec.end_ids})}
    letters = iter(" ?.,:()" + string.ascii_lowercase + string.digits + GREEK_AND_CYRILLIC)
    vocabulary = {special.get(i) or next(letters): i for i in range(spec.vocabulary)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Lowercase(), decoders.Fuse()
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": chat_template} if chat_template else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
