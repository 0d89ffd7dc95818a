import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BartConfig,
    BartForSequenceClassification,
    pipeline,
)

from dlmengine import Error
from dlmengine.judges.models import (
    EMBEDDER,
    PERPLEXITY_MODEL,
    Embedder,
    Judge,
    Perplexity,
    train_head,
)
from dlmengine.judges.text import distinct_bigrams, repetition
from dlmengine.steering.records import JudgeSpec
from dlmengine.sweep.metrics import Scored, interference, summarize

CPU = torch.device("cpu")
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["A dull film.", "It was the most wonderful evening of the whole year, and we loved it."]


def test_distinct_bigrams_and_repetition():
    assert distinct_bigrams("The cat, the cat") == 3 / 4
    assert repetition("The cat, the cat") == pytest.approx(2 / 5)
    assert (distinct_bigrams(""), repetition("")) == (0, 0)


def test_a_summary_has_both_means_and_a_median():
    def scored(a, b, c, perplexity):
        return Scored(text="x y", confidence={"a": a, "b": b, "c": c}, perplexity=perplexity)

    steered = summarize([scored(0.8, 0.1, 0.5, p) for p in (10, 20, 9000)], ["a", "b"])
    assert (steered.control, steered.arithmetic) == pytest.approx((0.08**0.5, 0.45))
    assert steered.perplexity == 20
    plain = summarize([scored(0, 0.3, 0.1, 5), scored(1, 0.3, 0.1, 5)], ["a"])
    assert plain.control_interval == (0, 1)
    assert interference(steered, plain, ["b", "c"]) == pytest.approx(0.3)


def test_a_hub_judge_matches_transformers_and_names_its_labels():
    spec = JudgeSpec(model=SST2, labels={"good": "positive", "bad": "0"})
    found = Judge(spec, None, CPU)(TEXTS)
    bad, good = pipeline("text-classification", SST2, device="cpu")(TEXTS)
    assert (found["bad"][0], found["good"][1]) == pytest.approx((bad["score"], good["score"]))
    with pytest.raises(Error, match="no 'happy', only NEGATIVE, POSITIVE"):
        Judge(JudgeSpec(model=SST2, labels={"good": "happy"}), None, CPU)(TEXTS)


def test_perplexity_matches_the_models_own_loss_despite_padding():
    gpt2 = Perplexity(CPU)
    rows = [gpt2.tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]
    stock = AutoModelForCausalLM.from_pretrained(PERPLEXITY_MODEL)
    expected = [stock(ids, labels=ids).loss.exp().item() for ids in rows]
    assert gpt2(TEXTS) == pytest.approx(expected, rel=1e-4)


def test_a_trained_head_judges_new_text():
    animals = ["dog", "cat", "horse", "rabbit", "sheep", "tiger"]
    tools = ["hammer", "drill", "wrench", "chisel", "saw", "screwdriver"]
    head, _ = train_head(Embedder(EMBEDDER, CPU)(animals + tools), [0] * 6 + [1] * 6)
    spec = JudgeSpec(
        model=EMBEDDER, labels={"a": "animal", "t": "tool"}, classes=["animal", "tool"]
    )
    found = Judge(spec, head, CPU)(["goat", "pliers"])
    assert found["a"][0] > 0.7 and found["t"][1] > 0.7


@pytest.mark.parametrize(
    "classes", [["contradiction", "neutral", "entailment"], ["ENTAILMENT", "no"]]
)
def test_a_zero_shot_judge_matches_transformers(tmp_path, classes):
    tokenizer = AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = BartConfig(
        d_model=16,
        init_std=0.5,
        id2label=dict(enumerate(classes)),
        label2id={name: i for i, name in enumerate(classes)},
        **{f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()},
    )
    torch.manual_seed(0)
    BartForSequenceClassification(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    labels = {"word": "sad", "sentence": "This example is sad."}
    found = Judge(JudgeSpec(model=str(tmp_path), labels=labels), None, CPU)(TEXTS)
    stock = pipeline("zero-shot-classification", str(tmp_path), device="cpu")
    expected = [row["scores"][0] for row in stock(TEXTS, ["sad"], multi_label=True)]
    assert abs(expected[0] - expected[1]) > 1e-3
    assert found["word"] == found["sentence"] == pytest.approx(expected, abs=1e-5)
