"""A loaded model as the package's own parts use it. None of this is public."""

import os
import shlex
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from dlmengine.backbones import Backbone
from dlmengine.backbones.base import noise_level
from dlmengine.backbones.loading import free_memory
from dlmengine.engine.generation import Generation
from dlmengine.engine.recipe import load_recipe
from dlmengine.engine.rewrite import RewriteTask, Rewriting
from dlmengine.engine.tasks import Call, Task
from dlmengine.engine.text import Codec
from dlmengine.errors import InputError, LoadError
from dlmengine.files import PathLike
from dlmengine.layers.passes import Pass
from dlmengine.limits import MAX_LENGTH, MAX_SEED, whole_number
from dlmengine.runtime import Room, Scheduler, Slots
from dlmengine.runtime.capture import Capturer
from dlmengine.runtime.graphs import Graphs
from dlmengine.runtime.slots import cache_bytes_per_token
from dlmengine.steering import Pack
from dlmengine.steering.pack import FILE_NAME
from dlmengine.steering.records import ModelIdentity
from dlmengine.steering.resident import ResidentPack
from dlmengine.steering.schedule import Schedule, Steer

# Without a batch size, this many rows or this many tokens run at once, whichever is less.
BATCH_ROWS = 64
BATCH_TOKENS = {"cpu": 2_048, "cuda": 16_384}
HELD_PER_RUN = 8  # with an exact cache, a pass runs few of the tokens that its rows hold
PACKS_KEPT = 8
GRAPH_SETS_KEPT = 2


class Core:
    def __init__(
        self, model: Backbone, identity: ModelIdentity, tokenizer: Any, graphs: bool = False
    ) -> None:
        self.model, self.identity = model, identity
        self.recipe = load_recipe(model.spec.family).for_model(model)
        self.codec = Codec(tokenizer, model.spec, self.recipe.text_start, self.recipe.template)
        self.sampling = self.recipe.sampling
        self.source = identity.id  # what `Engine.load` opens the model by
        # The options of `Engine.load` that change the output, the dtype aside, if not the defaults.
        self.loading: dict[str, Any] = {}
        self.pack: Pack | None = None
        self.capturer: Callable[[torch.device], Capturer] | None = Capturer if graphs else None
        self.idle_graphs: deque[Graphs] = deque(maxlen=GRAPH_SETS_KEPT)
        self._lock = threading.Lock()
        self._resident = lru_cache(PACKS_KEPT)(partial(ResidentPack, device=model.device))
        self._stored_pack = lru_cache(PACKS_KEPT)(lambda source, stamp: Pack.load(source))

    def call(
        self,
        steer: Steer = None,
        schedule: Schedule = "uniform",
        seed: int | None = None,
        pack: PathLike | Pack | None = None,
        keywords: Mapping[str, Any] | None = None,
    ) -> Call:
        sampling = self.sampling.updated(keywords or {}, self.recipe.fast)
        self.recipe.check(sampling, self.model.spec)
        chosen = self.pack if pack is None else self._opened(pack)
        no_pack = (
            f"{self.identity.id} has no pack to steer with. Make one from a few sentences, with "
            f"`engine.learn` or `dlmengine learn POLE --model {shlex.quote(self.source)} "
            "--examples FILE --out PACK`, and pass it as the pack. From a labelled corpus, use "
            "`dlmengine fit`."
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
            self.recipe.rules,
        )

    def start(self, task: Task, key: Any = None) -> Generation:
        if isinstance(task, RewriteTask):
            return Rewriting(task, self.codec, self.recipe.rules, key)
        return Generation(task, self.codec, self.recipe.rules, key)

    def room(self, count: int, longest: int, batch_size: int | None, is_cached: bool) -> Room:
        """For `count` tasks, of which the largest has the size `longest`."""
        rows, device = min(count, batch_size or BATCH_ROWS), self.model.device
        if batch_size is not None:
            return Room(rows, rows * longest)
        is_exact = is_cached and self.model.spec.block is not None
        tokens = min(rows * longest, BATCH_TOKENS[device.type] * (HELD_PER_RUN if is_exact else 1))
        if is_cached:  # it leaves half of the free memory to the passes
            tokens = min(tokens, free_memory(device) // 2 // cache_bytes_per_token(self.model))
        return Room(rows, max(tokens, longest))

    def room_for(self, tasks: Sequence[Task], batch_size: int | None = None) -> Room:
        longest = max((task.size for task in tasks), default=0)
        return self.room(len(tasks), longest, batch_size, any(t.sampling.cache for t in tasks))

    @contextmanager
    def scheduler(
        self, pack: Pack | None, room: Room, eager: bool = False
    ) -> Iterator[Scheduler[Generation]]:
        """An empty one, for rows that steer with `pack`. No two in use share a buffer."""
        resident = None if pack is None else self._resident(pack)
        if self.capturer is None or eager:
            yield Scheduler(Slots(self.model, resident), room)
            return
        with self._lock:
            graphs = next((g for g in self.idle_graphs if g.slots.resident is resident), None)
            if graphs is not None:
                self.idle_graphs.remove(graphs)
        graphs = graphs or Graphs(Slots(self.model, resident), self.capturer)
        try:
            yield Scheduler(graphs.slots, room, graphs)
        finally:
            with self._lock:
                self.idle_graphs.append(graphs)

    def passes(
        self, pack: Pack | None, rows: Iterable[Generation], room: Room, eager: bool = False
    ) -> Iterator[Sequence[Generation]]:
        """Run the rows, taking each only when a slot is free, and yield those of each pass."""
        waiting = iter(rows)
        with self.scheduler(pack, room, eager) as scheduler:
            while True:
                for row in islice(waiting, room.rows - len(scheduler)):
                    scheduler.add(row)
                if not scheduler:
                    return
                yield scheduler.step()

    def finished(
        self, pack: Pack | None, tasks: Sequence[Task], batch_size: int | None = None
    ) -> Iterator[Generation]:
        """Each task's row as it ends, well or not, with the task's index as its key."""
        # The longest first, so that none of them is left to finish alone.
        order = sorted(range(len(tasks)), key=lambda i: -len(tasks[i].ids))
        rows = (self.start(tasks[i], i) for i in order)
        for ran in self.passes(pack, rows, self.room_for(tasks, batch_size)):
            yield from (row for row in ran if row.is_done)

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

    def inputs(self, ids: Any, mask: Any, sigma: Any, block: int | None = None) -> Pass:
        block = None if block is None else whole_number("block", block, 1, MAX_LENGTH)
        spec, texts = self.model.spec, [ids] if isinstance(ids, str) else ids
        if isinstance(texts, list | tuple) and texts and all(isinstance(t, str) for t in texts):
            if mask is not None:
                raise InputError("attention_mask goes with token ids. Texts are padded for you.")
            ids, mask = self.codec.padded(texts)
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
        if ids.dim() != 2 or ids.is_floating_point() or ids.dtype == torch.bool or ids.numel() == 0:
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
        return self.model.whole(ids.long(), real, sigma, block)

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
