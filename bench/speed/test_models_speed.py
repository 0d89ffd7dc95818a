"""SmolLM2's real weights, and LLaDA 2 mini's real shape with random ones, on the CPU."""

import time
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from turns import in_turn, random_states, step_by_step

from dlmengine.backbones.families import parsed
from dlmengine.backbones.llada2 import Mixture
from dlmengine.backbones.weights import Weights
from dlmengine.bench.setup import load_setup
from dlmengine.bench.workload import Workload
from dlmengine.loading.recipe import load_recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = (Path(__file__).parents[1] / "chats.txt").read_text("utf-8").splitlines()
TINY_EXPERTS = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 32}


def timed(function):
    def turn(number):
        started = time.perf_counter()
        function(number)
        return time.perf_counter() - started

    return turn


@pytest.mark.parametrize("rows", [1, 16])
def test_steered_chat_against_transformers(case, rows):
    """Both write greedily, from text to text, in float32. Only ours is steered."""
    setup, chats, length = load_setup(MODEL, device="cpu"), CHATS[:rows], case.size(64, 2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()

    def ours(number):
        options = {"length": length, "temperature": 0, "ban_eos": True}
        samples = setup.engine.generate(chats, steer=setup.steer, pack=setup.pack, **options)
        assert [sample.passes for sample in samples] == [length] * rows

    @torch.inference_mode()
    def theirs(number):
        batch = tokenizer.apply_chat_template(
            [[{"role": "user", "content": text}] for text in chats],
            add_generation_prompt=True,
            padding=True,
            return_dict=True,
            return_tensors="pt",
        )
        ids = model.generate(**batch, min_new_tokens=length, max_new_tokens=length, do_sample=False)
        tokenizer.batch_decode(ids[:, -length:])

    turns = in_turn({"transformers": timed(theirs), "ours": timed(ours)})
    case.time(f"SmolLM2-135M: {rows} × {length}", turns, rounds=3)
    case.ratio("transformers", "ours", at_least=1.5)
    for name in ("ours", "transformers"):
        case.figure(name, rows * length / case.median(name), " tokens/s")


def test_steering_llada2(case):
    """One of its two blocks is steered, where the whole model has four of twenty."""
    setup = case.random_model(case.size("llada2", "llada"), 2)
    work = Workload(setup, length=case.size(28, 4), steps=case.size(14, 1))
    methods = {name: work.method(name) for name in ("unsteered", "fused")}
    case.time(f"{setup.label}: one block", step_by_step(methods), rounds=4)
    case.ratio("fused", "unsteered", at_most=1.01)
    case.figure("op's share", 100 * work.op_time().share, "%")


class Theirs(Weights):
    """The weights of transformers' layer, under LLaDA 2's names."""

    def __init__(self, layer, dtype):
        super().__init__(torch.device("cpu"), dtype)
        self.tensors = {name: tensor.detach() for name, tensor in layer.state_dict().items()}
        self.tensors["gate.expert_bias"] = layer.gate.e_score_correction_bias
        for n, both in enumerate(self.tensors["experts.gate_up_proj"]):
            parts = *both.chunk(2), self.tensors["experts.down_proj"][n]
            for name, part in zip(("gate", "up", "down"), parts, strict=True):
                self.tensors[f"experts.{n}.{name}_proj.weight"] = part

    def take(self, name, *shape):
        return self.tensors[name.removeprefix("mlp.")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_experts_against_transformers(case, dtype):
    """DeepSeek-V3's layer routes as LLaDA 2's does. Each of its two ways to run on a CPU races."""
    config = parsed(load_recipe("llada2").config | case.size({}, TINY_EXPERTS))
    shared = (
        "hidden_size",
        "moe_intermediate_size",
        "num_experts_per_tok",
        "n_group",
        "topk_group",
    )
    settings = transformers.DeepseekV3Config(
        **config.model_dump(include={*shared, "routed_scaling_factor"}),
        n_routed_experts=config.num_experts,
    )
    layer = DeepseekV3MoE(settings).to(dtype)
    for parameter in layer.parameters():
        parameter.uniform_(-0.03, 0.03)
    ours = Mixture(config, Theirs(layer, dtype), "mlp")

    def theirs(way, x):
        settings._experts_implementation = way  # noqa: SLF001 (the layer alone has no other switch)
        return layer(x)

    # One row's block, and those of 16 rows.
    inputs = {tokens: random_states(tokens, config.hidden_size, dtype) for tokens in (32, 512)}
    turns = {}
    for tokens, x in inputs.items():
        turns[f"ours {tokens}"] = timed(lambda _, x=x: ours(x))
        for way in ("eager", "grouped_mm"):
            expected = theirs(way, x).float()
            error = (ours(x) - expected).norm() / expected.norm()
            assert error < max(1e-5, 4 * torch.finfo(dtype).eps)
            turns[f"{way} {tokens}"] = timed(lambda _, way=way, x=x: theirs(way, x))
    case.time(f"{config.num_experts} experts, {dtype}", in_turn(turns), rounds=3, warm_up=False)
    for tokens in inputs:
        best = min((f"{way} {tokens}" for way in ("eager", "grouped_mm")), key=case.median)
        case.ratio(best, f"ours {tokens}", at_least=1)
