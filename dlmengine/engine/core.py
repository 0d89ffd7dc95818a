"""A loaded model as the package's own parts use it. None of this is public."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dlmengine.backbones import Backbone
from dlmengine.backbones.base import noise_level
from dlmengine.engine.recipe import load_recipe
from dlmengine.engine.requests import Sample
from dlmengine.engine.tasks import Call, Task
from dlmengine.engine.text import Codec
from dlmengine.errors import InputError, LoadError
from dlmengine.files import PathLike
from dlmengine.limits import MAX_SEED, whole_number
from dlmengine.samplers import Denoiser
from dlmengine.samplers.graphs import GraphCache, StaticDenoiser
from dlmengine.steering import Pack, Steering
from dlmengine.steering.records import ModelIdentity
from dlmengine.steering.schedule import Schedule, Steer, alpha_table


class Core:
    def __init__(
        self, model: Backbone, identity: ModelIdentity, tokenizer: Any, graphs: bool = False
    ) -> None:
        self.model, self.identity = model, identity
        self.recipe = load_recipe(model.spec.family)
        self.codec = Codec(tokenizer, model.spec, self.recipe.text_start)
        self.graphs = GraphCache() if graphs else None
        self.source = identity.id
        is_instruct = identity.id.split("/")[-1] == (self.recipe.instruct or "").split("/")[-1]
        self.sampling = self.recipe.sampling.updated({"chat": is_instruct and bool(tokenizer)})
        self.pack: Pack | None = None

    def call(
        self,
        steer: Steer = None,
        schedule: Schedule = "uniform",
        seed: int | None = None,
        pack: PathLike | Pack | None = None,
        keywords: dict[str, Any] | None = None,
    ) -> Call:
        sampling = self.sampling.updated(keywords or {})
        if sampling.sampler == "analytic" and self.model.spec.family != "sedd":
            raise InputError("The analytic sampler needs SEDD's scores, which this model lacks.")
        chosen = self.pack if pack is None else pack if isinstance(pack, Pack) else Pack.load(pack)
        no_pack = (
            f"{self.identity.id} has no pack to steer with. Make one with `dlmengine fit --model "
            f"{shlex.quote(self.source)} --out run`, then pass run/pack.safetensors as the pack."
        )
        return Call(
            self.codec,
            sampling,
            frozenset(keywords or ()),
            self.fitting(chosen),
            no_pack,
            steer,
            "uniform" if schedule is None else schedule,
            None if seed is None else whole_number("seed", seed, 0, MAX_SEED),
        )

    def denoiser(self, call: Call, tasks: Sequence[Task], eager: bool = False) -> Denoiser:
        rows, steering = [task.row for task in tasks], None
        if call.pack is not None and any(task.doses for task in tasks):
            table = alpha_table(call.pack, [task.doses for task in tasks], [r.steps for r in rows])
            steering = Steering._with_table(call.pack, torch.from_numpy(table)).to(
                self.model.device
            )
        if self.graphs is None or eager:
            return Denoiser(self.model, call.sampling, rows, steering)
        return StaticDenoiser(self.model, call.sampling, rows, steering, self.graphs)

    def run(self, call: Call, tasks: Sequence[Task]) -> list[Sample]:
        """Generate one batch."""
        return list(map(call.sample, tasks, self.denoiser(call, tasks).finish()))

    def frames(self, call: Call, tasks: Sequence[Task]) -> Iterator[list[Sample]]:
        if tasks:
            denoiser = self.denoiser(call, tasks)
            for _ in denoiser.run():
                yield list(map(call.sample, tasks, denoiser.canvases()))

    def fitting(self, pack: Pack | None) -> Pack | None:
        """Return the pack if it belongs with this model."""
        if pack is None:
            return None
        spec, own = self.model.spec, self.identity
        if pack.width != spec.width or max(pack.layers) >= spec.depth:
            raise LoadError(
                f"{pack.name} was made for another model: it steers layers {list(pack.layers)} at "
                f"width {pack.width}, and {own.id} has {spec.depth} layers of width {spec.width}."
            )
        if pack.model and not pack.model.matches(own):
            raise LoadError(
                f"{pack.name} was made for another model: {pack.model.id}, whose weights are not "
                f"those of {own.id}. To try it anyway, pass Pack.load(...).for_any_model()."
            )
        return pack

    def inputs(self, ids: Any, mask: Any, sigma: Any) -> tuple[Tensor, Tensor | None, Tensor]:
        spec = self.model.spec
        try:
            ids = torch.as_tensor(ids, device=self.model.device)
            real = None if mask is None else torch.as_tensor(mask, device=self.model.device).bool()
            if sigma is not None:
                sigma = torch.as_tensor(
                    sigma, dtype=torch.float32, device=self.model.device
                ).reshape(-1)
        except (TypeError, ValueError, RuntimeError) as failure:
            raise InputError(
                f"input_ids and attention_mask must be [B, L], and sigma numbers: {failure}"
            ) from None
        if ids.dim() != 2 or ids.is_floating_point() or ids.numel() == 0:
            raise InputError(
                f"input_ids must be integers [B, L], not {ids.dtype} {list(ids.shape)}."
            )
        if ids.shape[1] > spec.max_length:
            raise InputError(f"{ids.shape[1]} tokens pass the model's limit of {spec.max_length}.")
        if ids.min() < 0 or ids.max() >= spec.vocabulary:
            raise InputError(f"Token ids run from 0 to {spec.vocabulary - 1}.")
        if real is not None and real.shape != ids.shape:
            raise InputError(f"attention_mask must be {list(ids.shape)}, not {list(real.shape)}.")
        if sigma is None:
            counted = torch.ones_like(ids) if real is None else real
            masks = ((ids == spec.mask_id) * counted).sum(1).float()
            sigma = noise_level(masks / counted.sum(1).clamp(min=1))
        if len(sigma) not in (1, len(ids)):
            raise InputError(f"sigma must be one number or {len(ids)}, not {len(sigma)}.")
        return ids.long(), real, sigma
