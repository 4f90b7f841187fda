"""Small embedding models and rerankers with seeded random weights, laid out as the published ones are.

The script that records their references imports this too, so it imports nothing of bonsaiq.
"""

import json
import string

import numpy as np
import safetensors.numpy

WIDTH, HEADS, LAYERS, FFN, POSITIONS = 64, 2, 2, 96, 64
# Long enough for a text to take several steps.
DECODER_CONTEXT = 1200
MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERY = "How often should a bonsai be watered?"
# The last two are past every limit, and are truncated.
TEXTS = [
    "Water a bonsai whenever the top of its soil is dry.",
    "Crème brûlée à São Paulo: naïve Ångström, İstanbul, Straße.",
    "盆栽は小さな木です。中文也可以，한국어도.",
    "So good 😀🌳👍🏽 !!",
    "  Tabs\tand\r\nlines,\u00a0odd\u200b blanks \ufb01 \uff21 ",
    "",
    "x" * 120 + " [SEP] </s> 3.14e-10",
    "The queue gives each tenant its turn, and a worker reads what it is given. " * 48,
    "Les arbres poussent lentement. 木はゆっくり育つ。 🌱 Деревья растут медленно. " * 40,
]
# A query that is too long, too.
PAIRS = [(QUERY, text) for text in TEXTS] + [(TEXTS[-2], TEXTS[0]), (TEXTS[-2], TEXTS[-1]), (TEXTS[-1], TEXTS[-2])]

_WORDS = ["the", "a", "bonsai", "water", "queue", "and", "is", "its", "The"]
_LETTERS = string.ascii_lowercase + string.digits + "TWH.,?!:é盆栽"
_ALL_POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPTS = {"query": "a query: ", "document": "The text: "}


def _special(texts, vocab):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": vocab.index(text), "content": text, "special": True, **flags} for text in texts]


def _template(single, pair, vocab):
    def parts(words):
        for word in words.split():
            name, _, kind = word.partition(":")
            yield {"Sequence" if name in "AB" else "SpecialToken": {"id": name, "type_id": int(kind or 0)}}

    names = {word.partition(":")[0] for word in pair.split()} - {"A", "B"}
    tokens = {name: {"id": name, "ids": [vocab.index(name)], "tokens": [name]} for name in sorted(names)}
    return {"type": "TemplateProcessing", "single": [*parts(single)], "pair": [*parts(pair)], "special_tokens": tokens}


def _word_piece(lower_case=True):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocab = list(dict.fromkeys([*special, *_LETTERS, *(f"##{each}" for each in [*_LETTERS, "ed", "er"]), *_WORDS]))
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    tokenizer = {
        "added_tokens": _special(special, vocab),
        "normalizer": normalizer | {"lowercase": lower_case},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": _template("[CLS] A [SEP]", "[CLS] A [SEP] B:1 [SEP]:1", vocab),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": model | {"max_input_chars_per_word": 100, "vocab": {text: n for n, text in enumerate(vocab)}},
    }
    roles = dict(zip(("pad_token", "unk_token", "cls_token", "sep_token", "mask_token"), special, strict=True))
    return tokenizer, {"tokenizer_class": "BertTokenizer", "do_lower_case": lower_case, **roles}, len(vocab)


def _unigram():
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    vocab = [*special, "▁", *_LETTERS, *(f"▁{word}" for word in _WORDS), "ed", "er", "ter", "wa"]
    scores = [0.0] * 4 + (-np.random.RandomState(0).randint(8, 40, len(vocab) - 4) / 4).tolist()
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    tokenizer = {
        "added_tokens": _special(special, vocab),
        # The smallest table that changes nothing: a trie of one empty block.
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAQA" + "A" * 1368},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "post_processor": _template("<s> A </s>", "<s> A </s> </s> B </s>", vocab),
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": 3, "vocab": list(zip(vocab, scores, strict=True))},
    }
    roles = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "</s>"}
    settings = {"add_prefix_space": True, "clean_up_tokenization_spaces": True, **roles}
    return tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast", **settings}, len(vocab)


def _byte_level(appends_end):
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    merges = [["y", "e"], ["ye", "s"], ["n", "o"], ["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["Ġ", "W"], [">", ":"]]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocab = [*map(chr, [*printable, *range(0x100, 0x144)]), *map("".join, merges), *special]
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
        r"\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    tokenizer = {
        "added_tokens": _special(special, vocab),
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytewise]},
        "post_processor": _template("A <|endoftext|>", "A B <|endoftext|>", vocab) if appends_end else bytewise,
        "decoder": bytewise,
        "model": {"type": "BPE", "vocab": {text: n for n, text in enumerate(vocab)}, "merges": merges},
    }
    roles = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast", **roles}, len(vocab)


def _biased(shapes):
    return {f"{name}.{kind}": shape[: 2 - n] for name, shape in shapes.items() for n, kind in enumerate(_KINDS)}


_KINDS = ("weight", "bias")


def _bert_shapes(vocab_size, positions, types):
    tables = {"word": vocab_size, "position": positions, "token_type": types}
    shapes = {"embeddings.LayerNorm": (WIDTH,)}
    for layer in (f"encoder.layer.{number}." for number in range(LAYERS)):
        square = ("self.query", "self.key", "self.value", "output.dense")
        shapes |= {f"{layer}attention.{name}": (WIDTH, WIDTH) for name in square}
        shapes |= {f"{layer}{name}output.LayerNorm": (WIDTH,) for name in ("attention.", "")}
        shapes |= {f"{layer}intermediate.dense": (FFN, WIDTH), f"{layer}output.dense": (WIDTH, FFN)}
    return {f"embeddings.{name}_embeddings.weight": (rows, WIDTH) for name, rows in tables.items()} | _biased(shapes)


def _nomic_shapes(vocab_size):
    shapes = {"embeddings.word_embeddings.weight": (vocab_size, WIDTH), **_biased({"emb_ln": (WIDTH,)})}
    shapes["embeddings.token_type_embeddings.weight"] = (2, WIDTH)
    for layer in (f"encoder.layers.{number}." for number in range(LAYERS)):
        rows = {"attn.Wqkv": 3 * WIDTH, "attn.out_proj": WIDTH, "mlp.fc11": FFN, "mlp.fc12": FFN}
        shapes |= {f"{layer}{name}.weight": (count, WIDTH) for name, count in rows.items()}
        shapes |= {f"{layer}mlp.fc2.weight": (WIDTH, FFN), **_biased({f"{layer}norm{n}": (WIDTH,) for n in "12"})}
    return shapes


def _qwen_shapes(vocab_size):
    shapes = {"embed_tokens": (vocab_size, WIDTH), "norm": (WIDTH,)}
    for layer in (f"layers.{number}." for number in range(LAYERS)):
        shapes |= {f"{layer}self_attn.{name}_proj": (WIDTH // (1 + (name in "kv")), WIDTH) for name in "qkvo"}
        shapes |= {f"{layer}self_attn.{name}_norm": (WIDTH // HEADS,) for name in "qk"}
        shapes |= {f"{layer}{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}mlp.{name}_proj": (FFN, WIDTH) for name in ("gate", "up")}
        shapes[f"{layer}mlp.down_proj"] = (WIDTH, FFN)
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _save_weights(path, shapes):
    random, weights = np.random.RandomState(len(shapes)), {}
    for name, shape in shapes.items():
        values = random.standard_normal(shape).astype(np.float32)
        if len(shape) == 1:
            weights[name] = 0.3 * values + name.endswith("weight")
        else:
            weights[name] = values * (0.5 if "embed" in name else shape[1] ** -0.5)
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(weights, path, {"format": "pt"})


def save_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", "utf-8")


def _save_checkpoint(folder, config, shapes, vocabulary):
    tokenizer, settings, vocab_size = vocabulary
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS, "intermediate_size": FFN}
    save_json(folder / "config.json", {"vocab_size": vocab_size, **sizes, **config})
    save_json(folder / "tokenizer.json", {"version": "1.0", **tokenizer})
    save_json(folder / "tokenizer_config.json", settings)
    _save_weights(folder / "model.safetensors", shapes)


def _save_modules(folder, pooling, *, max_length, dense=(), normalize=True, **settings):
    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalize]
    entries = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" * bool(n), "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    save_json(folder / "modules.json", entries)
    save_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length, **settings})
    save_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH, **pooling})
    for number, (inputs, outputs, bias, activation) in enumerate(dense, 2):
        config = {"in_features": inputs, "out_features": outputs, "bias": bias}
        save_json(folder / f"{number}_Dense/config.json", config | {"activation_function": f"torch.nn.{activation}"})
        shapes = {"linear.weight": (outputs, inputs)} | ({"linear.bias": (outputs,)} if bias else {})
        _save_weights(folder / f"{number}_Dense/model.safetensors", shapes)


def _flag(mode):
    return {"pooling_mode_mean_tokens": False} | {f"pooling_mode_{mode}": True}


def _bert(folder, *, ranks=False, lower_case=True):
    vocabulary = _word_piece(lower_case)
    shapes = _bert_shapes(vocabulary[2], POSITIONS, 2) | _biased({"pooler.dense": (WIDTH, WIDTH)})
    config = {"model_type": "bert", "architectures": ["BertModel"], "max_position_embeddings": POSITIONS}
    config |= {"layer_norm_eps": 1e-12, "type_vocab_size": 2}
    if ranks:
        shapes = {f"bert.{name}": shape for name, shape in shapes.items()} | _biased({"classifier": (1, WIDTH)})
        config |= {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    _save_checkpoint(folder, config, shapes, vocabulary)


def _xlm_roberta(folder, *, ranks=False):
    vocabulary = _unigram()
    shapes = _bert_shapes(vocabulary[2], POSITIONS + 2, 1)
    config = {"model_type": "xlm-roberta", "architectures": ["XLMRobertaModel"], "pad_token_id": 1}
    config |= {"max_position_embeddings": POSITIONS + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    if ranks:
        shapes = {f"roberta.{name}": shape for name, shape in shapes.items()}
        shapes |= _biased({"classifier.dense": (WIDTH, WIDTH), "classifier.out_proj": (1, WIDTH)})
        config |= {"architectures": ["XLMRobertaForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    vocabulary[1]["model_max_length"] = POSITIONS
    _save_checkpoint(folder, config, shapes, vocabulary)


NOMIC_SETTINGS = {
    "n_embd": WIDTH,
    "n_head": HEADS,
    "n_layer": LAYERS,
    "n_inner": FFN,
    "n_positions": 8192,
    "activation_function": "swiglu",
    "layer_norm_epsilon": 1e-12,
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "causal", "prenorm"), False),
    "rotary_emb_interleaved": False,
    "model_type": "nomic_bert",
    "architectures": ["NomicBertModel"],
}


def _qwen3(folder, *, ranks=False):
    vocabulary = _byte_level(appends_end=not ranks)
    config = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}
    config |= {"num_key_value_heads": 1, "head_dim": WIDTH // HEADS, "max_position_embeddings": DECODER_CONTEXT}
    shapes = {"model." * ranks + name: shape for name, shape in _qwen_shapes(vocabulary[2]).items()}
    _save_checkpoint(folder, config | {"rope_theta": 1e6, "rms_norm_eps": 1e-6}, shapes, vocabulary)


EMBEDDERS = ("bert", "bert-bare", "bert-modules", "xlm-roberta", "nomic-bert", "qwen3-embedding")
RERANKERS = ("bert-reranker", "xlm-roberta-reranker", "qwen3-reranker")


def write_encoder(parent, name):
    folder = parent / name
    match name:
        case "bert":
            _bert(folder)
            _save_modules(folder, _flag("mean_tokens"), max_length=POSITIONS)
        case "bert-bare":
            _bert(folder)
        case "bert-modules":
            _bert(folder, lower_case=False)
            dense = [(WIDTH * len(_ALL_POOLINGS), 96, True, "Tanh"), (96, 40, False, "Identity")]
            pooling = {"pooling_mode": _ALL_POOLINGS, "include_prompt": False}
            _save_modules(folder, pooling, max_length=48, dense=dense, normalize=False, do_lower_case=True)
            save_json(
                folder / "config_sentence_transformers.json", {"prompts": PROMPTS, "default_prompt_name": "query"}
            )
        case "xlm-roberta":
            _xlm_roberta(folder)
            _save_modules(folder, _flag("cls_token"), max_length=POSITIONS)
        case "nomic-bert":
            vocabulary = _word_piece()
            _save_checkpoint(folder, NOMIC_SETTINGS, _nomic_shapes(vocabulary[2]), vocabulary)
            _save_modules(folder, _flag("mean_tokens"), max_length=2048)
        case "qwen3-embedding":
            _qwen3(folder)
            _save_modules(folder, _flag("lasttoken"), max_length=DECODER_CONTEXT)
        case _:
            {"bert": _bert, "xlm-roberta": _xlm_roberta, "qwen3": _qwen3}[name.removesuffix("-reranker")](
                folder, ranks=True
            )
    return folder
