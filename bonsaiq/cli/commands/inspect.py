"""`bonsaiq inspect`."""

from collections import Counter
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from bonsaiq.cli.settings import with_flags
from bonsaiq.models.active import active_weights
from bonsaiq.models.architecture import Experts
from bonsaiq.models.description import Model
from bonsaiq.models.load import load_model
from bonsaiq.native.engine import instruction_sets
from bonsaiq.native.gpu import open_gpu
from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.encoder import Encoder
from bonsaiq.protocol.images import DEFAULT_IMAGE_TOKENS
from bonsaiq.protocol.recommended import default_sampling
from bonsaiq.worker.config import MODEL_FORMS, ImageTokensFlag, MmprojFlag, MtpFlag, Sizing
from bonsaiq.worker.model.memory_plan import MemoryPlan, plan_memory

app = typer.Typer(add_completion=False)


@app.command()
@with_flags
def inspect(
    model: Annotated[str, typer.Argument(envvar="BONSAIQ_MODEL", help=MODEL_FORMS)],
    sizing: Sizing,
    mtp: MtpFlag = None,
    mmproj: MmprojFlag = None,
    image_max_tokens: ImageTokensFlag = DEFAULT_IMAGE_TOKENS,
) -> None:
    """Show a model, and the memory that a worker with these flags would plan. No weights are loaded."""
    described = load_model(model, mtp=mtp, mmproj=mmproj, image_max_tokens=image_max_tokens)
    plan = plan_memory(described, **sizing.plan_options)
    # Names come from the model's file, so they are never read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(_model_table(described), "", _plan_table(plan), "")
    if sizing.device == "cuda":
        console.print(f"The memory is that of {open_gpu().name}.")
    else:
        console.print(f"{plan.threads} threads; this CPU runs {', '.join(instruction_sets())}.")
    console.print("It fits." if plan.fits else f"It does not fit here: {plan.advice}.")


def _model_table(model: Model) -> Table:
    a, card = model.architecture, model.card
    weights_by_type: Counter[str] = Counter()
    for tensor in model.tensors.values():
        weights_by_type[tensor.type.name] += tensor.rows * tensor.columns
    mixers = Counter(layer.mixer.label for layer in a.layers)
    layers = [f"{count} {mixer}" for mixer, count in sorted(mixers.items(), reverse=True)] + ["an MTP head"] * bool(
        a.draft_head
    )
    ffn_widths = " and ".join(dict.fromkeys(f"{layer.ffn.width:,}" for layer in a.layers))
    heads = dict.fromkeys(
        f"{each.heads} heads of {each.head_size} on {each.kv_heads} KV heads"
        + f", over the last {each.window:,} tokens" * bool(each.window)
        for each in a.attentions
    )
    experts = dict.fromkeys(_experts(layer.ffn) for layer in a.layers if isinstance(layer.ffn, Experts))
    facts = {
        "Model": card.name,
        "Architecture": f"{a.family}, width {a.width:,}, feed-forward {ffn_widths}",
        "Layers": ", ".join(layers),
        "Attention": "; ".join(heads) or "none",
        **({"Experts": f"{'; '.join(experts)}; {active_weights(model):,} weights for a token"} if experts else {}),
        "Weights": ", ".join(f"{count:,} {name}" for name, count in weights_by_type.most_common()),
        "Hadamard": f"blocks of {model.hadamard.block_size}" if model.hadamard else "none",
        "Vocabulary": f"{a.vocab_size:,} tokens",
        **(_encoder_facts(card, card.encoder) if card.encoder else _writer_facts(model)),
    }
    table = Table.grid("", "", padding=(0, 2))
    for label, fact in facts.items():
        table.add_row(label, "".join(letter if letter.isprintable() else "?" for letter in fact))
    return table


def _writer_facts(model: Model) -> dict[str, str]:
    card = model.card
    facts = {
        "End tokens": ", ".join(f"{model.tokenizer.decode([token])} ({token})" for token in card.end_tokens),
        "Trained context": f"{card.trained_context:,} tokens",
        "Images": _images(model),
        "Chat template": "yes" if card.chat_template else "none",
        "Sampling": _sampling(card, thinks=True) or "no defaults",
    }
    return facts | ({"Without a thought": _sampling(card, thinks=False)} if card.sampling_advice else {})


def _images(model: Model) -> str:
    if not (model.tower and model.card.images):
        return "none"
    a, file = model.tower.architecture, model.tower.positions.file.path.name
    return (
        f"up to {model.card.images.max_tokens:,} tokens each, by {len(a.layers)} layers of width {a.width:,} in {file}"
    )


def _encoder_facts(card: ModelCard, encoder: Encoder) -> dict[str, str]:
    if encoder.task == "rerank":
        gives = {"Reranks": "by scores from 0 to 1" if encoder.normalizes else "by logits"}
    else:
        gives = {"Embeds": f"in {encoder.dimensions:,} dimensions, {'' if encoder.normalizes else 'not '}normalised"}
    return gives | {
        "Pooling": ", ".join(encoder.pooling),
        "Longest text": f"{card.trained_context:,} tokens",
        "Prompts": ", ".join(f"{name} {text!r}" for name, text in encoder.prompts.items()) or "none",
    }


def _experts(e: Experts) -> str:
    return f"{e.used} of {e.count}" + f", and a shared one of width {e.shared_width:,}" * bool(e.shared_width)


def _sampling(card: ModelCard, *, thinks: bool) -> str:
    defaults = default_sampling(card.sampling_defaults, card.sampling_advice, thinks=thinks)
    return ", ".join(f"{name} {value:g}" for name, value in defaults.items())


def _plan_table(plan: MemoryPlan) -> Table:
    parts = {
        "Weights": plan.weight_bytes,
        "  read for one token": round(plan.reads.for_rows(1)),
        f"KV, {plan.kv_type}: {plan.states} x {plan.ctx_size:,} tokens": plan.kv_bytes,
        f"Recurrent states: {plan.states} + {plan.checkpoints} checkpoints": plan.state_bytes,
        "Vision tower and its images": plan.tower_bytes,
        "Scratch": plan.sizes.scratch_bytes,
        "Graphs and the driver" if plan.device == "cuda" else "Python, samplers, grammars, store": plan.process_bytes,
        "Total": plan.total_bytes,
        "Available": plan.available_bytes,
    }
    table = Table("Memory plan", box=None, pad_edge=False)
    table.add_column("bytes", justify="right")
    table.add_column("GiB", justify="right")
    for label, size in parts.items():
        if size:
            table.add_row(label, f"{size:,}", f"{size / 2**30:.2f}")
    return table
