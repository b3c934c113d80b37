"""Which of a network's parameters each input reaches."""

import pytest
import torch
from torch import nn

import dpaudit
from dpaudit.data.dataset import NetworkInput
from dpaudit.models.calling import Caller

TOKENS = "input_ids token_type_ids attention_mask"


def network(signature):
    """It returns the arguments that it was given."""
    return type("Net", (nn.Module,), {"forward": eval(f"lambda self, {signature}: locals()")})()


def received(net, names):
    """For each parameter, the name of the input that reached it."""
    names = names.split()
    inputs = [NetworkInput(name=name, shape=(1,), type="integer", columns=[n]) for n, name in enumerate(names)]
    given = Caller(net, inputs, None).call(torch.arange(len(names))[None])
    given |= given.pop("kwargs", {}) | dict(enumerate(given.pop("args", ())))
    return {key: names[value.item()] for key, value in given.items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize(
    "signature",
    ["input_ids, attention_mask=None, position_ids=None, **kwargs", "**kwargs", "attention_mask, *args, **kwargs"],
)
@pytest.mark.parametrize("wrap", [lambda net: net, nn.DataParallel])
def test_a_tokenizers_dict_arrives_as_python_would_pass_it(signature, wrap):
    assert received(wrap(network(signature)), TOKENS) == {name: name for name in TOKENS.split()}


@pytest.mark.parametrize(
    ("signature", "names", "expected"),
    [
        ("ids, attention_mask", "attention_mask input_ids", {"ids": "input_ids", "attention_mask": "attention_mask"}),
        ("ids, mask, types", TOKENS, {"ids": "input_ids", "mask": "attention_mask", "types": "token_type_ids"}),
        ("X_num, X_cat", "x_cat x_num", {"X_num": "x_num", "X_cat": "x_cat"}),
        ("a, bias=None, **kwargs", "a scale", {"a": "a", "scale": "scale"}),
        ("ids, attention_mask=None, **kwargs", "ids mask", {"ids": "ids", "attention_mask": "mask"}),
        ("a=None, b=None, **kwargs", "ids mask", {"a": "ids", "b": "mask"}),
        ("x, lens=None", "x lengths", {"x": "x", "lens": "lengths"}),
        ("x1, x2", "x0 x1", {"x1": "x0", "x2": "x1"}),
        ("a, *args, mask=None", "a b mask", {"a": "a", 0: "b", "mask": "mask"}),
        ("a, /, mask=None", "a mask", {"a": "a", "mask": "mask"}),
    ],
)
def test_names_come_first_and_order_decides_the_rest(signature, names, expected):
    assert received(network(signature), names) == expected


@pytest.mark.parametrize("names", [TOKENS, "input_ids attention_mask token_type_ids", "input_ids token_type_ids"])
def test_an_input_with_no_place_is_refused_by_name(names):
    with pytest.raises(dpaudit.InputError, match="none of them is the input 'token_type_ids'"):
        received(network("input_ids, attention_mask=None, position_ids=None"), names)


def test_a_hugging_face_classifier_scores_as_it_does_itself():
    import transformers

    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, n_layers=1, n_heads=2, initializer_range=1.0)
    net, ids = transformers.DistilBertForSequenceClassification(config).eval(), torch.randint(9, (200, 6))
    x = {"input_ids": ids, "token_type_ids": torch.zeros_like(ids), "attention_mask": (ids > 1).long()}
    y = net(**x).logits.argmax(1)
    assert 0 < y.sum() < 200
    assert dpaudit.disparity(net, x, y).overall.accuracy == 1
