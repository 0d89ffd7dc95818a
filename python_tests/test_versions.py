"""What differs across the declared versions. `make dist-check` runs these at the lowest."""

import json
import logging

import pytest
from support import CHAT_TEMPLATE, DATA, add_tokenizer, copy_checkpoint

from dlmengine import Engine, Error


@pytest.fixture
def load(tmp_path):
    """Loads a model whose tokenizer's config has these changes."""

    def load(**changes):
        path = add_tokenizer(copy_checkpoint(DATA / "llada", tmp_path / "chat"))
        (path / "chat_template.jinja").write_text(CHAT_TEMPLATE)
        config = path / "tokenizer_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return Engine.load(path, device="cpu", prompt_format="plain")

    return load


def test_a_tokenizer_as_transformers_5_saves_it_loads_quietly(load, caplog, monkeypatch):
    import transformers

    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    with caplog.at_level(logging.WARNING):
        engine = load(
            backend="tokenizers", tokenizer_class="TokenizersBackend", extra_special_tokens=["z"]
        )
    assert "z" in engine.tokenizer.all_special_tokens
    assert engine.tokenizer.chat_template == CHAT_TEMPLATE
    assert len(engine.generate("ab", length=2)[0].tokens) == 2
    assert not caplog.messages


def test_a_damaged_tokenizer_is_refused_with_its_own_cause(load):
    with pytest.raises(Error, match=r"Cannot read the tokenizer.*sideways"):
        load(padding_side="sideways")
