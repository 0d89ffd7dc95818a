"""`Engine`: a loaded model, and the ways to run it."""

import logging
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dlmengine.backbones import Backbone, Checkpoint, load_backbone, random_backbone
from dlmengine.backbones.base import noise_level
from dlmengine.backbones.loading import dry_run
from dlmengine.engine.devices import choose_device, choose_dtype
from dlmengine.engine.recipe import load_recipe, locate
from dlmengine.engine.requests import Prompt, Request, Sample
from dlmengine.engine.tasks import Call, Task, as_requests, batches
from dlmengine.engine.text import Codec, load_tokenizer
from dlmengine.errors import InputError, LoadError
from dlmengine.files import PathLike
from dlmengine.limits import MAX_BATCH_SIZE, MAX_SEED, whole_number
from dlmengine.samplers import Denoiser
from dlmengine.samplers.graphs import GraphCache, StaticDenoiser
from dlmengine.steering import Pack, Steering
from dlmengine.steering.records import ModelIdentity
from dlmengine.steering.schedule import Schedule, Steer, alpha_table

logger = logging.getLogger(__name__)

Prompts = Prompt | Request | Sequence[Prompt | Request]


class Engine:
    """Make one with `Engine.load`. Several threads may call it at once."""

    def __init__(
        self, model: Backbone, identity: ModelIdentity, tokenizer: Any, graphs: bool = False
    ) -> None:
        self._model, self._identity = model, identity
        self._recipe = load_recipe(model.spec.family)
        self._codec = Codec(tokenizer, model.spec, self._recipe.text_start)
        self._graphs = GraphCache() if graphs else None
        self._source = identity.id
        is_instruct = identity.id.split("/")[-1] == (self._recipe.instruct or "").split("/")[-1]
        self._sampling = self._recipe.sampling.updated({"chat": is_instruct and bool(tokenizer)})
        self.pack: Pack | None = None

    @classmethod
    def load(
        cls,
        model: PathLike | None = None,
        pack: PathLike | Pack | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        *,
        revision: str | None = None,
        graphs: bool = False,
    ) -> "Engine":
        """Load a folder, a hub id, or one of roberta (the default), mdlm, sedd, llada and dream.

        The default is CUDA in bfloat16 where it can be had, and otherwise the CPU in float32.
        `graphs` replays each step as a CUDA graph.
        """
        place = choose_device(device)
        precision = choose_dtype(dtype, place)
        if graphs and place.type != "cuda":
            raise InputError(f"CUDA graphs need a CUDA device, not {place}.")
        if pack is not None and not isinstance(pack, Pack):
            pack = Pack.load(pack)  # first, as it fails sooner

        checkpoint = Checkpoint(locate(model), revision)
        recipe = load_recipe(dry_run(checkpoint.config)[0].spec.family)
        tokenizer = load_tokenizer(checkpoint, recipe)
        if getattr(tokenizer, "mask_token_id", None) is not None:
            checkpoint.config.setdefault("mask_token_id", tokenizer.mask_token_id)
        backbone, fingerprint = load_backbone(checkpoint, place, precision)
        identity = ModelIdentity(
            id=checkpoint.id, revision=checkpoint.revision, fingerprint=fingerprint
        )
        engine = cls(backbone, identity, tokenizer, graphs)
        engine._source = checkpoint.id if checkpoint.revision else str(checkpoint.folder.resolve())

        if pack is None and recipe.shipped_pack:
            shipped = Pack.load(recipe.shipped_pack)
            pack = shipped if shipped.model and shipped.model.matches(identity) else None
        engine.pack = engine._fitting(pack)
        logger.info("Loaded %s on %s in %s", identity.id, place, precision)
        return engine

    @classmethod
    def _random(
        cls,
        config: dict[str, Any],
        device: torch.device,
        dtype: torch.dtype,
        graphs: bool = False,
    ) -> "Engine":
        """For benchmarks and checks: any shape, with no download."""
        identity = ModelIdentity(id="random weights", revision=None, fingerprint="random")
        return cls(random_backbone(config, device, dtype), identity, None, graphs)

    @property
    def device(self) -> torch.device:
        return self._model.device

    @property
    def dtype(self) -> torch.dtype:
        return self._model.dtype

    @property
    def tokenizer(self) -> Any:
        return self._codec.tokenizer

    def generate(
        self,
        prompts: Prompts = "",
        *,
        steer: Steer = None,
        schedule: Schedule = "uniform",
        seed: int | None = None,
        pack: PathLike | Pack | None = None,
        batch_size: int | None = None,
        **sampling: Any,
    ) -> list[Sample]:
        """Return one sample for each prompt, in order. docs/generating.md has the keywords."""
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        call = self._call(steer, schedule, seed, pack, sampling)
        tasks = [call.task(request, i) for i, request in enumerate(as_requests(prompts))]
        samples: dict[int, Sample] = {}
        for batch in batches(tasks, batch_size, self.device.type):
            samples.update(zip(batch, self._run(call, [tasks[i] for i in batch]), strict=True))
        return [samples[i] for i in range(len(tasks))]

    def stream(
        self,
        prompts: Prompts = "",
        *,
        steer: Steer = None,
        schedule: Schedule = "uniform",
        seed: int | None = None,
        pack: PathLike | Pack | None = None,
        **sampling: Any,
    ) -> Iterator[list[Sample]]:
        """Run the prompts as one batch, and yield the partly masked samples after each step.

        The last list is what `generate` returns. Steps that reveal nothing may be skipped.
        """
        call = self._call(steer, schedule, seed, pack, sampling)
        tasks = [call.task(request, i) for i, request in enumerate(as_requests(prompts))]
        return self._frames(call, tasks)

    @torch.no_grad()
    def logits(self, input_ids: Any, attention_mask: Any = None, sigma: Any = None) -> Tensor:
        """The raw, unsteered head output [B, L, V]. By default `sigma` follows the mask rate."""
        return self._model.head(self._model(*self._inputs(input_ids, attention_mask, sigma)))

    @torch.no_grad()
    def states(
        self, input_ids: Any, layers: Sequence[int], attention_mask: Any = None, sigma: Any = None
    ) -> dict[int, Tensor]:
        """The unsteered output [B, L, d] of each block in `layers`. Later blocks are not run."""
        if not isinstance(layers, Iterable):
            raise InputError(f"layers must be a list, not {layers!r:.80}.")
        wanted = [whole_number("A layer", n, 0, self._model.spec.depth - 1) for n in layers]
        return self._model.states(*self._inputs(input_ids, attention_mask, sigma), wanted)

    def _call(
        self,
        steer: Steer = None,
        schedule: Schedule = "uniform",
        seed: int | None = None,
        pack: PathLike | Pack | None = None,
        keywords: dict[str, Any] | None = None,
    ) -> Call:
        sampling = self._sampling.updated(keywords or {})
        if sampling.sampler == "analytic" and self._model.spec.family != "sedd":
            raise InputError("The analytic sampler needs SEDD's scores, which this model lacks.")
        chosen = self.pack if pack is None else pack if isinstance(pack, Pack) else Pack.load(pack)
        no_pack = (
            f"{self._identity.id} has no pack to steer with. Make one with `dlmengine fit --model "
            f"{shlex.quote(self._source)} --out run`, then pass run/pack.safetensors as the pack."
        )
        return Call(
            self._codec,
            sampling,
            frozenset(keywords or ()),
            self._fitting(chosen),
            no_pack,
            steer,
            "uniform" if schedule is None else schedule,
            None if seed is None else whole_number("seed", seed, 0, MAX_SEED),
        )

    def _denoiser(self, call: Call, tasks: Sequence[Task], eager: bool = False) -> Denoiser:
        rows, steering = [task.row for task in tasks], None
        if call.pack is not None and any(task.doses for task in tasks):
            table = alpha_table(call.pack, [task.doses for task in tasks], [r.steps for r in rows])
            steering = Steering._with_table(call.pack, torch.from_numpy(table)).to(self.device)
        if self._graphs is None or eager:
            return Denoiser(self._model, call.sampling, rows, steering)
        return StaticDenoiser(self._model, call.sampling, rows, steering, self._graphs)

    def _run(self, call: Call, tasks: Sequence[Task]) -> list[Sample]:
        """Generate one batch."""
        return list(map(call.sample, tasks, self._denoiser(call, tasks).finish()))

    def _frames(self, call: Call, tasks: Sequence[Task]) -> Iterator[list[Sample]]:
        if tasks:
            denoiser = self._denoiser(call, tasks)
            for _ in denoiser.run():
                yield list(map(call.sample, tasks, denoiser.canvases()))

    def _fitting(self, pack: Pack | None) -> Pack | None:
        """Return the pack if it belongs with this model."""
        if pack is None:
            return None
        spec, own = self._model.spec, self._identity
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

    def _inputs(self, ids: Any, mask: Any, sigma: Any) -> tuple[Tensor, Tensor | None, Tensor]:
        spec = self._model.spec
        try:
            ids = torch.as_tensor(ids, device=self.device)
            real = None if mask is None else torch.as_tensor(mask, device=self.device).bool()
            if sigma is not None:
                sigma = torch.as_tensor(sigma, dtype=torch.float32, device=self.device).reshape(-1)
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
