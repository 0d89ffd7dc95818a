"""Whether a checkpoint was read rightly: what tiny random ones cannot show, in a few passes."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dlmengine.engine import Engine
from dlmengine.errors import BuildError, LoadError
from dlmengine.runtime import Row
from dlmengine.sae import SAE
from dlmengine.steering import Pack, Steering
from dlmengine.steering.reference import steer_reference
from dlmengine.tasks.requests import Request
from dlmengine.tasks.task import make_task

# Easy to predict, and longer than ModernBERT's window.
PARAGRAPH = (
    "There are seven days in a week and twelve months in a year. The sun rises in the east and "
    "sets in the west. Every morning, I get out of bed, brush my teeth, and drink a cup of coffee. "
    "Then I put on my coat, open the front door, and walk to the bus stop at the end of the "
    "street. Last summer, my brother and I went to Paris, the capital of France. We had a very "
    "good time, and we would like to go back as soon as we can."
)
HIDDEN_EVERY, ROWS = 7, 4  # each row hides other tokens
LEAST_RIGHT = 0.25  # always guessing "the" gets about 0.1
SHIFTS = (-1, 0, 1, 2)
FEATURES = 16


class Checkup:
    """Each check raises if it fails, and otherwise says what it found."""

    def __init__(self, engine: Engine) -> None:
        if engine.tokenizer is None:
            raise LoadError(f"{engine.identity.id} has no tokenizer, so it cannot read a text.")
        self.engine, self.spec, self.tokenizer = engine, engine.model.spec, engine.tokenizer
        self.ids = engine.codec.framed(PARAGRAPH, self.spec.max_length // 2)

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        if self.spec.has_mask:
            yield "mask token", self.mask_token
        yield "end tokens", self.end_tokens
        if self.engine.sampling.chat:
            yield "chat template", self.chat_template
        yield "prediction", self.prediction
        yield "shift of the logits", self.shift
        yield "cache", self.cache
        yield "op on the model's states", self.op

    def mask_token(self) -> str:
        mask, added = self.spec.mask_id, self.tokenizer.added_tokens_decoder
        masks = {token for token in added if "mask" in added[token].content.lower()}
        masks |= {self.tokenizer.mask_token_id} & added.keys()
        masks = {token for token in masks if token < self.spec.vocabulary}
        if masks and mask not in masks:
            raise LoadError(
                f"It is {self._named(mask)}, but the tokenizer's is {self._named(min(masks))}. "
                "Correct --mask-id, or mask_token_id in config.json."
            )
        return self._control_token(mask)

    def end_tokens(self) -> str:
        return ", ".join(map(self._control_token, self.spec.end_ids))

    def chat_template(self) -> str:
        """A reply that the sampler cannot see the end of would run on into another turn."""
        recipe, reply = self.engine.recipe, "Good morning."
        turns = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": reply}]

        def rendered(template: str | None) -> str:
            options = {"chat_template": template, "tokenize": False, **recipe.template}
            return str(self.tokenizer.apply_chat_template(turns, **options))

        self.engine.codec.chat_with_reply(turns)  # refuses a template that cannot render these
        own, published = rendered(None), rendered(recipe.chat_template)
        if own.strip() != published.strip():
            raise LoadError(f"It writes {own!r}, and the recipe's writes {published!r}.")
        after = own.rpartition(reply)[2]
        has_token = set(self.engine.codec.ids(after)) & set(self.spec.end_ids)
        if not has_token and not any(end in after for end in recipe.rules.reply_ends):
            raise LoadError(f"A reply ends with {after!r}, which holds none of the end tokens.")
        return f"a reply ends with {after!r}"

    def prediction(self) -> str:
        right = self._right[self.spec.shift]
        found = f"{right:.0%} of a paragraph's hidden tokens"
        if right < LEAST_RIGHT:
            raise LoadError(f"It gets {found}, and a trained model gets {LEAST_RIGHT:.0%} or more.")
        return found

    def shift(self) -> str:
        own, best = self.spec.shift, max(SHIFTS, key=self._right.__getitem__)
        if self._right[best] < LEAST_RIGHT:
            raise LoadError("It cannot be told, as no shift predicts the paragraph.")
        if best != own:
            raise LoadError(
                f"{self.spec.family} has a shift of {own}, which gets {self._right[own]:.0%}, but "
                f"{best} gets {self._right[best]:.0%}. The checkpoint was trained another way."
            )
        others = max(right for shift, right in self._right.items() if shift != own)
        return f"{own}; no other gets more than {others:.0%}"

    @torch.inference_mode()
    def cache(self) -> str:
        """A row's second pass, with and without its cache."""
        engine, is_exact = self.engine, self.spec.block is not None
        keywords: dict[str, Any] = {"cache": "prefix", "length": 8, "ban_eos": True}
        keywords |= {} if is_exact else {"sampler": "confidence"}
        keywords |= {} if engine.sampling.sampler == "causal" else {"block": 4}
        options = engine.options(seed=0, keywords=keywords)
        row = Row(make_task(options, Request(self.ids)))
        with engine.runner.scheduler(None, engine.runner.limits_for([row.task])) as scheduler:
            scheduler.add(row)
            scheduler.step()
            row.check()
            cached = row.move

            def logits(window: tuple[int, int] | None) -> Tensor:
                row.move = cached._replace(window=window)
                found = engine.model.head(scheduler.features([row])).float()
                return found - found.mean(1, keepdim=True)

            if not is_exact:
                logits(None)  # refreshes the keys that the first reveal made stale
            found = logits(cached.window)
            row.policy.sampling = row.policy.sampling.model_copy(update={"cache": None})
            expected = logits(None)
        gap = float((found - expected).norm() / expected.norm())
        if not gap <= max(1e-4, 8 * torch.finfo(engine.dtype).eps):
            raise BuildError(f"Cached logits differ from uncached ones by {gap:.1e} of their size.")
        return f"within {gap:.0e} of uncached" if gap else "equal to uncached"

    @torch.no_grad()
    def op(self) -> str:
        """Real states have outliers that random ones lack. The edit is about as large as they."""
        layers = sorted({0, self.spec.depth // 2, self.spec.depth - 1})
        generator, width, gaps = torch.Generator().manual_seed(0), self.spec.width, []
        for layer, x in self.engine.states([self.ids], layers).items():
            before = x.cpu().clone()
            sizes = before.float().norm(dim=-1)
            w_enc, w_dec = torch.randn(2, FEATURES, width, generator=generator) / width**0.5
            delta = torch.randn(1, FEATURES, generator=generator) * sizes.median() / FEATURES**0.5
            sae = SAE(w_enc, torch.zeros(FEATURES), w_dec, torch.zeros(width))
            shifts = {layer: dict(enumerate(delta[0].tolist()))}
            steering = Steering(Pack.from_features({layer: sae}, {"test": shifts}), {"test": 1})
            found = steering.to(x.device)(x, layer).cpu().float()

            alpha, first = torch.ones(1, 1, 1, 1), torch.zeros(1, dtype=torch.int64)
            weights = delta, w_enc, sae.b_enc, w_dec
            expected = steer_reference(before, alpha, first, first, 0, *weights, True).float()
            gaps.append((found - expected).norm(dim=-1) / expected.norm(dim=-1).maximum(sizes))
        gap = float(torch.cat(gaps).max())
        if not gap <= max(1e-5, torch.finfo(self.engine.dtype).eps):
            raise BuildError(f"It differs from the reference by {gap:.1e} of a state's size.")
        return f"within {gap:.0e} of the reference"

    @cached_property
    def _right(self) -> dict[int, float]:
        """For each shift, the share of the hidden tokens that are the model's first guess."""
        spec, ids = self.spec, torch.tensor(self.ids).repeat(ROWS, 1)
        places = torch.arange(ids.shape[1])
        hidden = places % HIDDEN_EVERY == torch.arange(ROWS)[:, None]
        hidden &= (places >= max(SHIFTS)) & (places < len(places) + min(SHIFTS))
        shown = spec.noised(ids, hidden, torch.Generator().manual_seed(0))
        logits = self.engine.logits(shown).cpu()
        if not logits.isfinite().all():
            raise LoadError("Its logits are not finite.")
        logits[..., list(spec.barred_ids)] = -torch.inf
        guesses = logits.argmax(-1)
        return {s: float((guesses.roll(s, 1) == ids)[hidden].float().mean()) for s in SHIFTS}

    def _control_token(self, token: int) -> str:
        if token < len(self.tokenizer) and token not in self.tokenizer.added_tokens_decoder:
            raise LoadError(f"To the tokenizer, {self._named(token)} is ordinary text.")
        return self._named(token)

    def _named(self, token: int) -> str:
        name = self.tokenizer.convert_ids_to_tokens(token) if token < len(self.tokenizer) else None
        return str(token) if name is None else f"{token} ({name})"
