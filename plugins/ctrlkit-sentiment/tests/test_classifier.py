import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModel, AutoModelForSequenceClassification, BertConfig, PreTrainedTokenizerFast

import ctrlkit
from ctrlkit.authoring import check_attribute

default = ctrlkit.get_attribute("classifier_sentiment")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "good", "bad", "day", "a"]


def save_classifier(folder, kind=AutoModelForSequenceClassification, **options):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", model_max_length=32
    ).save_pretrained(folder)
    config = BertConfig(
        vocab_size=len(WORDS),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        max_position_embeddings=32,
        initializer_range=0.5,
        id2label={0: "negative", 1: "positive"},
        **options,
    )
    torch.manual_seed(0)
    network = kind.from_config(config).eval()
    network.save_pretrained(folder)
    return default.configure(model=folder), network


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("classifier"))[0]


def test_keeps_the_contract(tiny):
    report = check_attribute(tiny)
    assert report.passed, report


@pytest.mark.parametrize(
    ("problem_type", "probabilities"),
    [(None, lambda logits: logits.softmax(0)), ("multi_label_classification", torch.sigmoid)],
)
def test_value_is_the_probability_of_the_label(tmp_path, problem_type, probabilities):
    attribute, network = save_classifier(tmp_path, problem_type=problem_type)
    expected = probabilities(network(torch.tensor([[2, 6, 3, 5]])).logits[0]).tolist()
    found = [attribute.configure(label=label).measure("a good day") for label in ("negative", "POSITIVE")]
    assert found == pytest.approx(expected, abs=1e-6)


def test_a_batch_keeps_its_order_and_cuts_long_texts(tiny):
    texts = [
        "bad " * 100,
        "",
        "good",
        " ",
        "good",
        *("a bad day " * (i % 7) + "good " * i for i in range(40)),
    ]
    values = tiny.measure_batch(texts)
    assert values == pytest.approx([tiny.measure(text) for text in texts], abs=1e-5)
    assert values[1] is values[3] is None
    assert values[0] != values[2]


def test_configure_leaves_the_original_alone(tiny):
    assert tiny.configure(label=1).settings == {"model": tiny.model, "label": "1"}
    assert tiny.settings["label"] == "POSITIVE"


def test_an_unknown_label_lists_the_real_ones(tiny):
    with pytest.raises(ctrlkit.CtrlkitError, match=r"no label 'joy'.*negative or positive"):
        tiny.configure(label="joy").measure("good")


def test_a_model_that_is_no_classifier_is_refused(tmp_path):
    with pytest.raises(ctrlkit.CtrlkitError, match="Can't load"):
        default.configure(model=tmp_path).measure("good")
    with pytest.raises(ctrlkit.CtrlkitError, match="no trained classifier head"):
        save_classifier(tmp_path, kind=AutoModel)[0].measure("good")


def test_pickled_weights_are_refused(tmp_path):
    attribute, network = save_classifier(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ctrlkit.CtrlkitError, match="in safetensors"):
        attribute.measure("good")


@pytest.mark.real_model
def test_the_default_model_tells_praise_from_blame():
    praise, blame = default.measure_batch(["A warm, funny and moving film.", "A dull waste of an evening."])
    assert praise > 0.9 and blame < 0.1
