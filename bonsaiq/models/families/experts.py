"""What the families with experts share."""

import re
from collections import defaultdict
from typing import Any

from bonsaiq.models.architecture import Experts
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.rearranged import stacked
from bonsaiq.models.tensors import Stored
from bonsaiq.protocol.errors import ModelError

_SIGMOID = 2
# A checkpoint's mlp.experts.3.up_proj.weight, or blk.0.ffn_up.3.weight in early GGUF files of Mixtral.
_ONE_EXPERT = re.compile(r"(.*\.experts|blk\.\d+\.ffn_[a-z]+)\.(\d{1,4})(\..+)")


def gguf_experts(keys: Fields, **form: Any) -> Experts:
    """`form` has the fields that the family fixes. A file that says otherwise is refused."""
    width = keys.integer("expert_feed_forward_length", keys.get("feed_forward_length"))
    experts = Experts(keys.integer("expert_count"), keys.integer("expert_used_count"), width, **form)
    keys.only("expert_gating_func", 0, _SIGMOID if experts.sigmoid else 1)
    keys.only("expert_weights_norm", True)
    keys.only("expert_weights_scale", 0, experts.weight_scale)
    keys.only("expert_group_count", 0, 1)
    return experts


def config_experts(config: Fields, width_key: str, **form: Any) -> Experts:
    count = config.integer("num_experts", config.get("num_local_experts"))
    return Experts(count, config.integer("num_experts_per_tok"), config.integer(width_key), **form)


def experts_stacked(stored: Stored) -> Stored:
    """Where each expert has tensors of its own, they become one, which has their name without the number."""
    tensors: Stored = {}
    numbered: defaultdict[str, Stored] = defaultdict(dict)
    for name, tensor in stored.items():
        if match := _ONE_EXPERT.fullmatch(name):
            numbered[match.expand(r"\1.#\3")][name] = tensor
        else:  # A checkpoint that stacks its experts gives them no suffix.
            tensors[name + ".weight" * bool(re.search(r"\.experts\.\w+_proj$", name))] = tensor

    for pattern, found in numbered.items():
        names = [pattern.replace("#", str(number), 1) for number in range(len(found))]
        for name in names:
            if name not in found:
                raise ModelError(f"tensor {shown(name)} is missing")
            if (found[name].type_name, found[name].shape) != (found[names[0]].type_name, found[names[0]].shape):
                raise ModelError(f"tensor {shown(name)} differs from the first expert's in type or shape")
        whole = pattern.replace(".#", "_exps" if pattern.startswith("blk.") else "", 1)
        if whole in tensors:
            raise ModelError(f"tensor {shown(names[0])} is also part of {shown(whole)}")
        tensors[whole] = stacked([found[name] for name in names])
    return tensors
