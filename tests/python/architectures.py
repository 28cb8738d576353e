"""A tiny model of any architecture of transformers or diffusers, and inputs that it takes."""

import functools
import inspect
import itertools
import re

import torch
from torch import nn

from nibblemm.torch._dense import is_linear, stack_names

WIDTH, HEADS, WORDS = 32, 2, 128
MOST_PARAMETERS = 30e6

DEPTH = r"(n|num)_?(?!feat_)(\w+_)?(layers?|blocks)|(\w*(coder|text|vision)_)?layers|\w*depth"
SIZES = {
    r"(?!max_)\w*vocab_size\w*": WORDS,
    r"(n|num)_\w*experts|moe_num_experts": 4,
    r"num_experts_per_tok\w*|moe_top_?k|moe_k|top_k_experts": 2,
    "image_size": 64,
    r"n_group|topk_group|n_shared_experts": 1,
}
WIDTHS = {
    r"\w*(head_dim|head_size)|d_kv|d_head|kv_channels|rotary_dim": WIDTH // HEADS,
    r"\w*(n|num)_\w*heads?|\w*attention_heads|\w*_heads|heads": HEADS,
    r"\w*(intermediate_(size|dim)|ffn?_dim|ffn_hidden_size|mlp_dim)\w*|d_ff|n_inner|d_inner": 48,
    r"\w*(hidden_(size|dim)|embed(ding)?_(dim|size)|d_model|projection_dim)|n_embd|d_embed": WIDTH,
    r"dim|emb_dim|inner_dim|model_dim|\w*_lora_rank": WIDTH,
    r"(cross|joint)_attention_dim|text_dim|caption_channels|cap_feat_dim": WIDTH,
}


def shrunk(settings, rules):
    """Those of the settings that a rule makes smaller."""
    small = {}
    for name, value in settings.items():
        size = next((size for rule, size in rules.items() if re.fullmatch(rule, name)), None)
        if size and type(value) is int and value > size:
            small[name] = size
    return small


def shrink_config(config, rules):
    settings = dict(vars(config))
    small = shrunk(settings, rules)
    depths = {settings[name]: small[name] for name in small if re.fullmatch(DEPTH, name)}
    for name, value in settings.items():
        if hasattr(value, "model_type"):
            shrink_config(value, rules)
        elif re.search(r"token_(id|index)$", name) and type(value) is int and value >= WORDS:
            small[name] = WORDS - 1 - len(small) % 16
        elif name == "depths" and isinstance(value, list | tuple):
            small[name] = [1 for _ in value]
        elif re.search(r"layer|block", name) and isinstance(value, list) and len(value) in depths:
            small[name] = [value[0], next((v for v in value if v != value[0]), value[0])]
    for name, value in small.items():
        object.__setattr__(config, name, value)
    return config


def transformers_names():
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return [name for name in sorted(CONFIG_MAPPING_NAMES) if transformers_class(name)]


def transformers_class(model_type):
    """The name of one with a head, where there is one."""
    from transformers.models.auto import modeling_auto

    heads = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"]
    tables = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in heads] + ["MODEL_MAPPING_NAMES"]
    others = [name for name in vars(modeling_auto) if name.endswith("_MAPPING_NAMES")]
    for table in tables + [name for name in others if name.startswith("MODEL_FOR")]:
        if name := getattr(modeling_auto, table).get(model_type):
            return name if isinstance(name, str) else name[0]
    return None


def transformers_builders(model_type):
    import transformers

    def build(rules, derives):
        kind = getattr(transformers, transformers_class(model_type))
        config = transformers.AutoConfig.for_model(model_type)
        if derives:  # the constructor computes some sizes from others
            taken = inspect.signature(type(config)).parameters
            given = {name: value for name, value in vars(config).items() if name in taken}
            config = type(config)(**shrunk(given, rules))
        shrink_config(config, {} if derives else rules)
        config.validate()
        return kind._from_config(type(config).from_dict(config.to_dict()))

    deep, narrow = {DEPTH: 2} | SIZES, SIZES | WIDTHS
    tries = (
        (deep | narrow, False),
        (deep | narrow, True),
        (narrow, True),
        (narrow, False),
        (deep, False),
        (SIZES, False),
    )
    return [functools.partial(build, *each) for each in tries]


def transformers_inputs(model):
    config = model.config
    eye = getattr(config, "vision_config", None) or config
    side = getattr(eye, "image_size", None) or 64
    sides = (side, side) if isinstance(side, int) else tuple(side)[-2:]
    channels = getattr(eye, "num_channels", None) or 3
    bins = getattr(config, "num_mel_bins", None) or 80
    frames = 2 * (getattr(config, "max_source_positions", None) or 32)
    ids = torch.randint(4, 12, (1, 8))
    choices = {
        "input_ids": [ids],
        "decoder_input_ids": [ids],
        "pixel_values": [None, torch.randn(1, channels, *sides)] if max(sides) <= 512 else [None],
        "input_values": [None, torch.randn(1, 2000), torch.randn(1, 1, 2000)],
        "input_features": [None, torch.randn(1, bins, frames), torch.randn(1, 64, bins)],
        "attention_mask": [None, torch.ones_like(ids)],
        "use_cache": [None, False],
    }
    return combinations(model, choices)


def diffusers_names():
    import diffusers

    listed = diffusers._import_structure["models"]
    kinds = {name: getattr(diffusers, name) for name in sorted(listed)}
    return [
        name
        for name, kind in kinds.items()
        if inspect.isclass(kind) and issubclass(kind, diffusers.ModelMixin)
        if issubclass(kind, diffusers.ConfigMixin)
    ]


def diffusers_builders(name):
    import diffusers

    kind = getattr(diffusers, name)
    defaults = {p.name: p.default for p in inspect.signature(kind).parameters.values()}
    narrow = {
        key: (WIDTH,) * len(value)
        for key, value in defaults.items()
        if re.search("out_channels", key) and isinstance(value, tuple | list)
    }
    # Rotary tables are laid out for the size of a head, so the later tries leave that.
    heads = {r"(?!\w*(head_dim|dim_head))\w*heads?": 1}
    one_head = [
        heads | {r"(?!\w*head|sample|patch)\w*(dim|size|channels)\w*": n} for n in (128, 64)
    ]
    deep = {DEPTH: 1, r"\w*layers\w*": 1, r"\w*vocab_size": WORDS}
    tries = [narrow | shrunk(defaults, deep | rules) for rules in (WIDTHS, *one_head, {})]
    return [functools.partial(kind, **settings) for settings in tries]


def diffusers_inputs(model):
    config = model.config

    def sizes(pattern):
        found = [v for k, v in config.items() if re.search(pattern, k) and type(v) is int]
        return list(dict.fromkeys(found))[:3] or [WIDTH]

    c = sizes("^in_channels")[0]
    shapes = (1, 16, c), (1, c, 16, 16), (1, c, 1, 16, 16), (1, 1, c, 16, 16), (1, c, 64)
    sample = [torch.randn(shape) for shape in shapes]
    text = sizes("(cross|joint)_attention_dim|caption_ch|text_(embed_)?dim|cap_feat|context")
    mask = [None, torch.ones(1, 6, dtype=torch.bool)]
    choices = {
        **dict.fromkeys(("hidden_states", "sample", "x"), sample),
        "encoder_hidden_states": [torch.randn(1, 6, size) for size in text],
        "pooled_projections": [torch.randn(1, size) for size in sizes("pooled")],
        "timestep": [torch.tensor([3.0]), torch.tensor([3])],
        "guidance": [None, torch.tensor([3.0])],
        "img_ids": [torch.zeros(16, 3), torch.zeros(16, 4)],
        "txt_ids": [torch.zeros(6, 3), torch.zeros(6, 4)],
        "controlnet_cond": sample[:2],
        "encoder_attention_mask": mask,
        "class_labels": [None, torch.tensor([1])],
    }
    return combinations(model, choices)


def combinations(model, choices):
    taken = [name for name in choices if name in inspect.signature(model.forward).parameters]
    for values in itertools.islice(itertools.product(*map(choices.get, taken)), 120):
        yield {name: value for name, value in zip(taken, values, strict=True) if value is not None}


@torch.no_grad()
def run(model, inputs):
    """All the finite numbers that the model gives, in one vector."""

    def leaves(output):
        if torch.is_tensor(output):
            return [output.flatten().double()] if output.is_floating_point() else []
        parts = output.values() if isinstance(output, dict) else output
        is_container = isinstance(output, dict | tuple | list)
        return [leaf for part in parts for leaf in leaves(part)] if is_container else []

    torch.manual_seed(0)
    numbers = torch.cat(leaves(model(**inputs)))
    return numbers[numbers.abs() < 1e30]


@torch.no_grad()
def _built(build):
    with torch.device("meta"):
        hollow = build()
    if not any(map(is_linear, hollow.modules())):
        raise ValueError("it has no linear layer")
    count = sum(parameter.numel() for parameter in hollow.parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it has {count} parameters")
    model = build().float().eval()
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.weight.numel():  # some start at zero
            nn.init.normal_(module.weight, std=0.5 * module.weight.shape[1] ** -0.5)
        for name in stack_names(module):
            nn.init.normal_(getattr(module, name), std=WIDTH**-0.5)
    return model


def tiny_model(library, name):
    """A model and its inputs; None for those if none that were tried suit it."""
    builders = transformers_builders if library == "transformers" else diffusers_builders
    inputs_for = transformers_inputs if library == "transformers" else diffusers_inputs
    idle, failure = None, None
    for build in builders(name):
        try:
            model = _built(build)
            candidates = list(inputs_for(model))
        except Exception as error:
            failure = failure or error
            continue
        idle = idle or model
        for inputs in candidates:
            try:
                if run(model, inputs).norm() > 0:
                    return model, inputs
            except Exception:
                continue
    if idle is None:
        raise LookupError(f"it does not build from a small config: {failure!r:.100}")
    return idle, None
