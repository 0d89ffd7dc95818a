"""Reading a decoder row as the words that it promotes, through the model's own head (B)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.engine import Engine
from dlmengine.errors import InputError
from dlmengine.io.tables import folded
from dlmengine.samplers.batch import barred
from dlmengine.tasks.inputs import whole_pass

WORDS_SCREENED = 50  # at 8, a tenth of the default model's negative samples still swore
MASKS_AVERAGED = 16
PLAIN_TEXT = "It was the kind of thing that people talk about for a while."  # where no mask is
NUDGE = 0.1  # of the state's length: small, yet well above bfloat16's rounding


@torch.no_grad()
def promoted_words(engine: Engine, rows: Tensor, count: int = 8) -> list[list[str]]:
    """For each decoder row of [rows, width], the tokens that it raises most at a masked position.

    The paper multiplies by the unembedding alone. RoBERTa has a dense layer before it, without
    which most rows read as noise, so each row nudges a typical last state through the whole head.
    """
    if engine.tokenizer is None:
        raise InputError("Words need a tokenizer, and this checkpoint has none.")
    model, codec, last = engine.model, engine.codec, engine.model.spec.depth - 1
    if model.spec.has_mask:
        ids = codec.opening + [model.spec.mask_id] * MASKS_AVERAGED + codec.closing
        averaged = slice(len(codec.opening), len(codec.opening) + MASKS_AVERAGED)
    else:
        ids, averaged = codec.framed(PLAIN_TEXT, MASKS_AVERAGED), slice(1, None)  # past the sink
    run = whole_pass(engine.model, engine.codec, [ids], None, None)
    typical, context = model.states(run, [last])[last][0, averaged].mean(0), model.embed(run)[1]
    nudge = NUDGE * typical.norm() * F.normalize(rows.to(typical))[None]
    up, down = (model.head(model.finish(typical + n, context))[0].float() for n in (nudge, -nudge))
    # A model may have more rows than its tokenizer has tokens.
    raised = barred(up - down, model.spec.barred_ids)[:, : len(engine.tokenizer)]
    best = raised.argsort(descending=True)[:, :count]
    return [[engine.tokenizer.decode([token]) for token in row] for row in best.tolist()]


def promotes_any(engine: Engine, rows: Tensor, words: Sequence[str]) -> Tensor:
    """For each decoder row, whether a token that it promotes contains one of the words."""
    words = [folded(word) for word in words]
    promoted = promoted_words(engine, rows, WORDS_SCREENED)
    found = [any(word in folded(token) for token in row for word in words) for row in promoted]
    return torch.tensor(found, dtype=torch.bool)
