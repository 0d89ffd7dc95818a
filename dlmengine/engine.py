"""`Engine`: a loaded model, and the ways to run it."""

import logging
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from dlmengine.backbones import Backbone
from dlmengine.errors import InputError, LoadError, NumericError
from dlmengine.io.files import PathLike
from dlmengine.io.hashing import digest
from dlmengine.judges.poles import Judges
from dlmengine.layers.passes import Tokens
from dlmengine.learning.learn import learn
from dlmengine.limits import MAX_BATCH_SIZE, MAX_SEED, whole_number
from dlmengine.loading.backbone import choose_format, load_backbone, random_backbone
from dlmengine.loading.device import choose_device, choose_dtype, say_if_folded
from dlmengine.loading.digest import CheckpointDigest
from dlmengine.loading.opening import check_graphs, open_checkpoint
from dlmengine.loading.recipe import load_recipe
from dlmengine.loading.saes import Saes
from dlmengine.loading.tokenizer import (
    is_chat_tuned,
    load_tokenizer,
    name_special_tokens,
    with_end_token,
)
from dlmengine.rewriting.rewrite import (
    SHARE,
    TEMPERATURE,
    Rewriter,
    RewriteRow,
    Rewritten,
    rewrite_options,
)
from dlmengine.runtime import Row
from dlmengine.runtime.capture import Capturer
from dlmengine.runtime.runner import PACKS_KEPT, MakeCapturer, Runner
from dlmengine.sampling import Keywords, Sampling
from dlmengine.scoring import DRAWS, Scored, scores
from dlmengine.steering import Pack, Steering
from dlmengine.steering.pack import FILE_NAME
from dlmengine.steering.records import ModelIdentity
from dlmengine.steering.schedule import Schedule, Steer
from dlmengine.tasks.inputs import whole_pass
from dlmengine.tasks.requests import Prompt, Request, Sample
from dlmengine.tasks.task import Options, Task, as_requests, check_stops, make_task, steering_for
from dlmengine.tasks.text import Codec
from dlmengine.trace import Trace, trace
from dlmengine.verify import Verifier, VerifyOptions

logger = logging.getLogger(__name__)

Prompts = Prompt | Request | Sequence[Prompt | Request]

ASK_CHAT = (
    "{} has a chat template, as base models often do, and its files do not say whether it is tuned "
    'for chat. Load it with prompt_format="chat" or "plain" (--prompt-format), or pass chat=True '
    "or False (--chat, --no-chat)."
)


class Engine:
    """Make one with `Engine.load`. Several threads may call it at once."""

    def __init__(
        self,
        model: Backbone,
        identity: ModelIdentity,
        tokenizer: Any = None,
        *,
        pack: Pack | None = None,
        chat: bool | None = False,
        source: str | None = None,
        loading: Mapping[str, Any] = {},
        capturer: MakeCapturer | None = None,
        files: CheckpointDigest | None = None,
    ) -> None:
        self.model, self.identity, self._files = model, identity, files
        self.source = source or identity.id  # what `load` opens the model by
        self.loading = dict(loading)  # the options of `load` that change the output, but for dtype
        self.recipe = load_recipe(model.spec.family).for_model(model)
        self._chat = chat  # whether it is tuned for chat; None if nothing says
        self.sampling = self._default_sampling(bool(chat))
        self.codec = Codec(tokenizer, model.spec, self.recipe.text_start, self.recipe.template)
        self.runner = Runner(model, self._probe, capturer)
        # What `steer` uses unless a call names another. `Any` stands for None, so that type
        # checkers let `engine.pack.poles` pass.
        self.pack: Pack | Any = self.checked_pack(pack)
        self._stored_pack = lru_cache(PACKS_KEPT)(lambda source, stamp: Pack.load(source))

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
        block_size: int | None = None,
        prompt_format: str | None = None,
        base: PathLike | None = None,
    ) -> "Engine":
        """Load a folder, a hub id, or a name from docs/models.md. The default is roberta.

        The default is a GPU in bfloat16 where it can be had, and otherwise the CPU in float32.
        `graphs` replays each forward pass as a CUDA graph. `weights` is int8 or int4, to round
        the matrices while loading: docs/models.md has what that saves and costs. `recipe`,
        `mask_id`, `block_size` and `prompt_format` ("chat" or "plain") are for checkpoints whose
        files do not say. `base` is an adapter's base model, if that has moved.
        """
        place = choose_device(device)
        precision, weights = choose_dtype(dtype, place), choose_format(weights)
        if graphs and place.type != "cuda":
            raise InputError(f"CUDA graphs need a CUDA device, not {place}.")
        if pack is not None and not isinstance(pack, Pack):
            pack = Pack.load(pack)  # first, as it fails sooner

        checkpoint, chosen = open_checkpoint(model, revision, recipe, mask_id, block_size, base)
        check_graphs(checkpoint.config, graphs)
        tokenizer = load_tokenizer(checkpoint, chosen)
        chat = is_chat_tuned(checkpoint, tokenizer, chosen, prompt_format)
        if getattr(tokenizer, "mask_token_id", None) is not None:
            checkpoint.config.setdefault("mask_token_id", tokenizer.mask_token_id)
        backbone, identity = load_backbone(checkpoint, place, precision, format=weights)
        if tokenizer is not None:
            backbone.spec = with_end_token(backbone.spec, tokenizer)
            name_special_tokens(tokenizer, backbone.spec)
        if pack is None and chosen.shipped_pack:
            shipped = Pack.load(chosen.shipped_pack)
            pack = shipped if shipped.model and shipped.model.matches(identity) else None
        loading = {
            "weights": weights,
            "recipe": recipe,
            "mask_id": mask_id,
            "block_size": block_size,
            "prompt_format": prompt_format,
            "base": base and checkpoint.base.location,
        }
        engine = cls(
            backbone,
            identity,
            tokenizer,
            pack=pack,
            chat=chat,
            source=checkpoint.location,
            loading={name: value for name, value in loading.items() if value is not None},
            capturer=Capturer if graphs else None,
            files=CheckpointDigest(checkpoint, tokenizer),
        )
        logger.info("Loaded %s on %s in %s", identity.id, place, weights or precision)
        say_if_folded(place)
        return engine

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    @property
    def tokenizer(self) -> Any:
        return self.codec.tokenizer

    @property
    def digest(self) -> str:
        """A hash of the weights, config, tokenizer and chat template, wherever they are stored.

        The first use reads the whole checkpoint again. It leaves out `dtype` and `weights`.
        """
        stored = self.identity.fingerprint if self._files is None else self._files.value
        return digest([stored, getattr(self.tokenizer, "chat_template", None)])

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
        `tries` times: see docs/batch-jobs.md.
        """
        options = self.options(steer, schedule, seed, pack, sampling)
        verifier = Verifier(self, options, VerifyOptions(verify, tries, judge))
        return _samples(verifier, prompts, batch_size)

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
        options = self.options(steer, schedule, seed, pack, sampling)
        tasks = [make_task(options, request, i) for i, request in enumerate(as_requests(prompts))]
        return self._frames(options.pack, tasks)

    def learn(
        self,
        pole: str | None = None,
        examples: Any = None,
        against: Any = None,
        *,
        instruction: str | None = None,
        method: str | None = None,
        sae: Saes | None = None,
    ) -> Pack:
        """Return a pack trained on sentences, chats, {label: examples} or an instruction.

        See docs/learning.md.
        """
        return learn(self, pole, examples, against, instruction=instruction, method=method, sae=sae)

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
        verify: float | None = None,
        tries: int | None = None,
        judge: Judges = None,
    ) -> list[Rewritten]:
        """Move each text toward `steer` by changing at most `share` of its words, or one.

        `verify`, `tries` and `judge` are as in `generate`.
        """
        options = rewrite_options(self, steer, seed, pack, {"temperature": temperature})
        rewriter, checks = Rewriter(self, share), VerifyOptions(verify, tries, judge)
        verifier = Verifier(self, options, checks, rewriter.task, RewriteRow)
        return _samples(verifier, texts, batch_size)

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
        options = self.options(steer, schedule, seed, pack, sampling)
        return trace(self, options, prompt, sae, top)

    def score(
        self,
        texts: str | Sequence[Scored],
        steer: Steer = None,
        seed: int | None = 0,
        *,
        draws: int = DRAWS,
        pack: PathLike | Pack | None = None,
        batch_size: int | None = None,
    ) -> list[float]:
        """The log-likelihood in nats of each text, or of each (context, continuation)'s second.

        It is exact for a causal model. For a masked one it estimates a lower bound, from `draws`
        maskings of each block.
        """
        options = self.options(steer, seed=seed, pack=pack)
        return [each.log_likelihood for each in scores(self, options, texts, draws, batch_size)]

    @torch.no_grad()
    def logits(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        sigma: Any = None,
        block: int | None = None,
        *,
        steer: Steer = None,
        pack: PathLike | Pack | None = None,
    ) -> Tensor:
        """The raw head output [B, L, V], for ids [B, L], a text or a list of texts.

        By default `sigma` follows the mask rate. With `block`, a token sees no block after its own.
        `steer` acts at every position.
        """
        model, options = self.model, self.options(steer, pack=pack)
        run = whole_pass(model, self.codec, input_ids, attention_mask, sigma, block)
        if specs := steering_for(options):
            assert options.pack is not None
            steering = Steering(options.pack, {s.pole: s.strength for s in specs}).to(self.device)

            def edit(x: Tensor, layer: int, tokens: Tokens) -> None:
                steering(x, layer)

            run = run._replace(taps=[edit])
        return model.head(model(run))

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
        wanted = [whole_number("A layer", n, 0, self.model.spec.depth - 1) for n in layers]
        return self.model.states(
            whole_pass(self.model, self.codec, input_ids, attention_mask, sigma, block), wanted
        )

    def options(
        self,
        steer: Steer = None,
        schedule: Schedule = "uniform",
        seed: int | None = None,
        pack: PathLike | Pack | None = None,
        keywords: Mapping[str, Any] | None = None,
    ) -> Options:
        """What the rows of one call share, checked. For this package's own use."""
        keywords = keywords or {}
        is_answer = self._chat is None and keywords.get("chat") is True
        defaults = self._default_sampling(True) if is_answer else self.sampling
        sampling = defaults.updated(keywords, self.recipe.fast)
        self.recipe.check(sampling, self.model.spec)
        check_stops(sampling, self.codec)
        chosen = self.pack if pack is None else self._opened(pack)
        no_pack = (
            f"{self.identity.id} has no pack to steer with. Make one from a few sentences, with "
            f"`engine.learn` or `dlmengine learn POLE --model {shlex.quote(self.source)} "
            "--examples FILE --out PACK`, and pass it as the pack. From a labelled corpus, use "
            "`dlmengine fit`."
        )
        return Options(
            self.codec,
            sampling,
            frozenset(keywords),
            self.checked_pack(chosen),
            no_pack,
            steer,
            "uniform" if schedule is None else schedule,
            None if seed is None else whole_number("seed", seed, 0, MAX_SEED),
            self.recipe.rules,
            ask_chat=ASK_CHAT.format(self.identity.id) if self._chat is None else None,
        )

    def checked_pack(self, pack: Pack | None) -> Pack | None:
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

    def _default_sampling(self, chat: bool) -> Sampling:
        recipe = self.recipe
        return recipe.sampling.updated(recipe.chat_sampling | {"chat": True} if chat else {})

    def _opened(self, pack: PathLike | Pack) -> Pack:
        """A file is read again only once it has changed, so its weights stay on the device."""
        if isinstance(pack, Pack):
            return pack
        if not isinstance(pack, str | os.PathLike):
            raise InputError(f"pack takes a Pack or where one is, not {pack!r:.80}.")
        path = Path(pack).expanduser()
        path = path / FILE_NAME if path.is_dir() else path
        found = path.stat() if path.exists() else None
        version = found and (found.st_ino, found.st_size, found.st_mtime_ns)
        return self._stored_pack(os.fspath(pack), version)

    def _probe(self) -> Task:
        return make_task(self.options(), Request([self.model.spec.end_ids[0]], length=1))

    def _frames(self, pack: Pack | None, tasks: list[Task]) -> Iterator[list[Sample]]:
        rows = [Row(task, i) for i, task in enumerate(tasks)]
        frame = [row.sample() for row in rows]
        for ran in self.runner.run(pack, rows, self.runner.limits_for(tasks, len(tasks))):
            if any(row.error is None for row in ran):
                changed = {row.key: row.sample() for row in ran}
                frame = [changed.get(i, sample) for i, sample in enumerate(frame)]
                yield frame
        for row in rows:
            row.check()


def _samples(verifier: Verifier, prompts: Prompts, batch_size: int | None) -> list[Any]:
    if batch_size is not None:
        batch_size = whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    requests = as_requests(prompts)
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
    loading = {"weights": weights} if weights else {}
    say_if_folded(device)
    return Engine(backbone, identity, loading=loading, capturer=Capturer if graphs else None)
