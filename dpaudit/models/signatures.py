"""Which parameter of a network's `forward` each of its inputs goes to."""

import inspect
import re
from inspect import Parameter
from typing import Any

import torch
from torch import nn

from dpaudit.errors import InputError, listing

# Each of these means one thing, so none can take another's place.
_TOKENIZER_NAMES = {
    *("input_ids", "attention_mask", "token_type_ids", "position_ids", "special_tokens_mask", "offset_mapping"),
    *("head_mask", "inputs_embeds", "past_key_values", "decoder_input_ids", "labels"),
}
_MASKS = ("mask", "masks", "attn_mask", "input_mask")  # What else networks call a tokenizer's attention_mask.
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def named_parameters_of(net: nn.Module) -> list[Parameter]:
    """Those of `forward` that can be given by name."""
    return [each for each in _signature(net) if each.kind in _BY_NAME]


def _signature(net: nn.Module) -> list[Parameter]:
    if isinstance(net, torch.jit.ScriptModule):
        method: Any = net.forward
        return [
            Parameter(
                each.name,
                Parameter.POSITIONAL_OR_KEYWORD,
                default=None if each.has_default_value() else Parameter.empty,
            )
            for each in method.schema.arguments[1:]
        ]
    return list(inspect.signature(net.forward).parameters.values())


def _receiver(net: nn.Module, names: list[str]) -> nn.Module:
    """A wrapper such as DataParallel takes `*args` and `**kwargs`, and hands them on to a module inside it."""
    if [each.kind for each in _signature(net)] == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]:
        for child in net.children():
            if any(each.name in names or each.kind is Parameter.VAR_KEYWORD for each in _signature(child)):
                return _receiver(child, names)
    return net


def keywords_for(net: nn.Module, names: list[str]) -> list[str | None]:
    """For each input, the keyword to pass it by, or None to pass it by position.

    An input that `forward` names goes to that parameter, and never to another.
    """
    net = _receiver(net, names)
    kinds = {each.kind for each in _signature(net)}
    named = named_parameters_of(net)
    masks = [each.name for each in named if each.name in _MASKS and each.name not in names]
    spellings = {"attention_mask": masks[0]} if masks else {}
    spellings |= {each.name.lower(): each.name for each in named}  # An .npz file's names arrive in lower case.
    spellings |= {each.name: each.name for each in named}
    keywords = [spellings.get(name) for name in names]
    if all(keywords):
        return keywords
    in_order: list[str | None] = [None] * len(names)
    if all(re.fullmatch(r"x\d*", name) for name in names):  # Such names give only an order, as a tuple's do.
        return in_order
    if not any(keywords):
        has_room = Parameter.VAR_POSITIONAL in kinds or len(names) <= len(named)
        if has_room or Parameter.VAR_KEYWORD not in kinds:
            return in_order
    if kinds & {Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL} and Parameter.VAR_KEYWORD not in kinds:
        return _by_position_first(named, keywords)
    return _with_the_rest(named, names, keywords, takes_any=Parameter.VAR_KEYWORD in kinds)


def _by_position_first(named: list[Parameter], keywords: list[str | None]) -> list[str | None]:
    """Inputs that lead both the data and `forward` go by position, so that others can follow them into `*args`."""
    leading = [each.name for each in named if each.kind is Parameter.POSITIONAL_OR_KEYWORD]
    return [None] * len(leading) + keywords[len(leading) :] if keywords[: len(leading)] == leading else keywords


def _with_the_rest(
    named: list[Parameter], names: list[str], matched: list[str | None], takes_any: bool
) -> list[str | None]:
    """Each other input fills a required parameter, or else the optional one in its place, or else `**kwargs`."""
    keywords = list(matched)
    for index, name in enumerate(names):
        if keywords[index]:
            continue
        free = [each for each in named if each.name not in keywords and not {name, each.name} <= _TOKENIZER_NAMES]
        required = [each for each in free if each.default is each.empty]
        in_its_place = [each for each in named[index : index + 1] if each in free]
        if takes_any:  # Then only a name like `mask` for `attention_mask` shows that the place was meant.
            in_its_place = [
                each for each in in_its_place if name in each.name.split("_") or each.name in name.split("_")
            ]
        if not (required or in_its_place or takes_any):
            raise InputError(
                f"The model takes {listing([each.name for each in named])}, and none of them is the input {name!r}. "
                "Leave that input out, or name it as `forward` does."
            )
        keywords[index] = next((each.name for each in required + in_its_place), name)
    return keywords
