"""`Engine`: a loaded model, and the ways to run it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from dlmengine.backbones import Backbone, load_backbone, random_backbone
from dlmengine.backbones.loading import choose_format
from dlmengine.engine.core import Core
from dlmengine.engine.devices import choose_device, choose_dtype
from dlmengine.engine.learn import learn
from dlmengine.engine.opening import check_graphs, open_checkpoint
from dlmengine.engine.requests import Prompt, Request, Sample
from dlmengine.engine.rewrite import SHARE, TEMPERATURE, Rewritten, rewriting
from dlmengine.engine.saes import Saes
from dlmengine.engine.tasks import Call, Task, as_requests
from dlmengine.engine.tokenizer import is_chat_tuned, load_tokenizer, name_special_tokens
from dlmengine.engine.trace import Trace, trace
from dlmengine.engine.verify import Demand, Verifier
from dlmengine.errors import InputError, NumericError
from dlmengine.files import PathLike
from dlmengine.judges.jury import Judges
from dlmengine.limits import MAX_BATCH_SIZE, whole_number
from dlmengine.sampling import Keywords
from dlmengine.steering import Pack
from dlmengine.steering.records import ModelIdentity
from dlmengine.steering.schedule import Schedule, Steer

logger = logging.getLogger(__name__)

Prompts = Prompt | Request | Sequence[Prompt | Request]


class Engine:
    """Make one with `Engine.load`. Several threads may call it at once."""

    def __init__(
        self, model: Backbone, identity: ModelIdentity, tokenizer: Any, graphs: bool = False
    ) -> None:
        self.core = Core(model, identity, tokenizer, graphs)  # for this package's own use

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
        weights: str | None = None,
        recipe: str | None = None,
        mask_id: int | None = None,
    ) -> "Engine":
        """Load a folder, a hub id, or a name from docs/models.md. The default is roberta.

        The default is CUDA in bfloat16 where it can be had, and otherwise the CPU in float32.
        `graphs` replays each forward pass as a CUDA graph. `weights` is int8 or int4, to round
        the matrices while loading: docs/weights.md has what that saves and costs. `recipe` and
        `mask_id` are for checkpoints whose files do not say.
        """
        place = choose_device(device)
        precision, weights = choose_dtype(dtype, place), choose_format(weights)
        if graphs and place.type != "cuda":
            raise InputError(f"CUDA graphs need a CUDA device, not {place}.")
        if pack is not None and not isinstance(pack, Pack):
            pack = Pack.load(pack)  # first, as it fails sooner

        checkpoint, chosen = open_checkpoint(model, revision, recipe, mask_id)
        check_graphs(checkpoint.config, graphs)
        tokenizer = load_tokenizer(checkpoint, chosen)
        if getattr(tokenizer, "mask_token_id", None) is not None:
            checkpoint.config.setdefault("mask_token_id", tokenizer.mask_token_id)
        backbone, fingerprint = load_backbone(checkpoint, place, precision, format=weights)
        identity = ModelIdentity(
            id=checkpoint.id, revision=checkpoint.revision, fingerprint=fingerprint
        )
        engine = cls(backbone, identity, tokenizer, graphs)
        core = engine.core
        options = {"weights": weights, "recipe": recipe, "mask_id": mask_id}
        core.loading |= {name: value for name, value in options.items() if value is not None}
        core.source = checkpoint.id if checkpoint.revision else str(checkpoint.folder.resolve())
        if tokenizer is not None:
            name_special_tokens(tokenizer, backbone.spec)
        if is_chat_tuned(checkpoint, tokenizer, chosen):
            core.sampling = core.sampling.updated({"chat": True})

        if pack is None and chosen.shipped_pack:
            shipped = Pack.load(chosen.shipped_pack)
            pack = shipped if shipped.model and shipped.model.matches(identity) else None
        core.pack = core.fitting(pack)
        logger.info("Loaded %s on %s in %s", identity.id, place, weights or precision)
        return engine

    @property
    def pack(self) -> Pack | Any:
        """What `steer` uses unless a call names another. None if the model has no pack."""
        # `Any` stands for None, so that type checkers let `engine.pack.poles` pass.
        return self.core.pack

    @pack.setter
    def pack(self, pack: Pack | None) -> None:
        self.core.pack = pack

    @property
    def device(self) -> torch.device:
        return self.core.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.core.model.dtype

    @property
    def tokenizer(self) -> Any:
        return self.core.codec.tokenizer

    def generate(
        self,
        prompts: Prompts = "",
        *,
        steer: Steer = None,
        schedule: Schedule = "uniform",
        seed: int | None = None,
        pack: PathLike | Pack | None = None,
        batch_size: int | None = None,
        verify: float | None = None,
        tries: int | None = None,
        judge: Judges = None,
        **sampling: Unpack[Keywords],
    ) -> list[Sample]:
        """Return one sample for each prompt, in order. docs/generating.md has the keywords.

        With `verify`, a row is made again until its poles' judges give it that confidence, up to
        `tries` times: see docs/verifying.md.
        """
        call = self.core.call(steer, schedule, seed, pack, sampling)
        return self._samples(call, prompts, batch_size, Demand(verify, tries, judge))

    def stream(
        self,
        prompts: Prompts = "",
        *,
        steer: Steer = None,
        schedule: Schedule = "uniform",
        seed: int | None = None,
        pack: PathLike | Pack | None = None,
        **sampling: Unpack[Keywords],
    ) -> Iterator[list[Sample]]:
        """Run the prompts as one batch, and yield the partly masked samples after each pass.

        The last list is what `generate` returns.
        """
        call = self.core.call(steer, schedule, seed, pack, sampling)
        tasks = [call.task(request, i) for i, request in enumerate(as_requests(prompts))]
        return self._frames(call.pack, tasks)

    def learn(
        self,
        pole: str,
        examples: Iterable[str],
        against: Iterable[str] | None = None,
        *,
        sae: Saes | None = None,
    ) -> Pack:
        """Return a pack that steers toward what a few sentences share: see docs/learning.md.

        `against` has sentences that lack it. With `sae`, it selects features, not a direction.
        """
        return learn(self.core, pole, examples, against, sae)

    def rewrite(
        self,
        texts: str | Request | Sequence[str | Request],
        steer: Steer = None,
        share: float = SHARE,
        seed: int | None = None,
        *,
        temperature: float = TEMPERATURE,
        pack: PathLike | Pack | None = None,
        batch_size: int | None = None,
    ) -> list[Rewritten]:
        """Move each text toward `steer` by changing at most `share` of its words, or one."""
        call = rewriting(self.core, steer, share, seed, pack, {"temperature": temperature})
        return self._samples(call, texts, batch_size, Demand())

    def trace(
        self,
        prompt: Prompt | Request = "",
        *,
        steer: Steer = None,
        schedule: Schedule = "uniform",
        seed: int | None = None,
        pack: PathLike | Pack | None = None,
        sae: Saes | None = None,
        top: int = 8,
        **sampling: Unpack[Keywords],
    ) -> Trace:
        """Generate, and record the pack's features, or the `top` of `sae` at each position."""
        call = self.core.call(steer, schedule, seed, pack, sampling)
        return trace(self.core, call, prompt, sae, top)

    @torch.no_grad()
    def logits(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        sigma: Any = None,
        block: int | None = None,
    ) -> Tensor:
        """The raw, unsteered head output [B, L, V], for ids [B, L], a text or a list of texts.

        By default `sigma` follows the mask rate. With `block`, a token sees no block after its own.
        """
        model = self.core.model
        return model.head(model(self.core.inputs(input_ids, attention_mask, sigma, block)))

    @torch.no_grad()
    def states(
        self,
        input_ids: Any,
        layers: Sequence[int],
        attention_mask: Any = None,
        sigma: Any = None,
        block: int | None = None,
    ) -> dict[int, Tensor]:
        """The unsteered output [B, L, d] of each block in `layers`. Later blocks are not run."""
        if not isinstance(layers, Iterable):
            raise InputError(f"layers must be a list, not {layers!r:.80}.")
        wanted = [whole_number("A layer", n, 0, self.core.model.spec.depth - 1) for n in layers]
        return self.core.model.states(
            self.core.inputs(input_ids, attention_mask, sigma, block), wanted
        )

    def _samples(
        self, call: Call, prompts: Prompts, batch_size: int | None, demand: Demand
    ) -> list[Any]:
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        verifier, requests = Verifier(self.core, call, demand), as_requests(prompts)
        samples: list[Any] = [None] * len(requests)
        failure = None
        for row in verifier.outcomes(requests, batch_size):
            if row.error is None:
                samples[row.index] = row.sample
            failure = failure or row.error
        if isinstance(failure, NumericError):
            failure.samples = samples
        if failure is not None:
            raise failure
        return samples

    def _frames(self, pack: Pack | None, tasks: list[Task]) -> Iterator[list[Sample]]:
        rows = [self.core.start(task, i) for i, task in enumerate(tasks)]
        frame = [row.sample() for row in rows]
        for ran in self.core.passes(pack, rows, self.core.room_for(tasks, len(tasks))):
            if any(row.error is None for row in ran):
                changed = {row.key: row.sample() for row in ran}
                frame = [changed.get(i, sample) for i, sample in enumerate(frame)]
                yield frame
        for row in rows:
            row.check()


def random_engine(
    config: dict[str, Any],
    device: torch.device,
    dtype: torch.dtype,
    graphs: bool = False,
    weights: str | None = None,
) -> Engine:
    """For benchmarks and checks: any shape, with no download."""
    check_graphs(config, graphs)
    identity = ModelIdentity(id="random weights", revision=None, fingerprint="random")
    backbone = random_backbone(config, device, dtype, format=choose_format(weights))
    engine = Engine(backbone, identity, None, graphs)
    engine.core.loading |= {"weights": weights} if weights else {}
    return engine
