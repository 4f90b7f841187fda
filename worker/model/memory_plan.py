"""Sizes everything that a worker will hold, before any of it is allocated."""

import math
from dataclasses import dataclass, replace

from bonsaiq.models.active import WeightReads
from bonsaiq.models.architecture import Experts
from bonsaiq.models.description import Model
from bonsaiq.native.engine import PAGE_TOKENS, Capacity, Device, KvType, Sizes, measure
from bonsaiq.native.gpu import open_gpu
from bonsaiq.protocol.errors import ModelError
from bonsaiq.worker.model.geometry import engine_geometry, tensor_layout, without_draft_head
from bonsaiq.worker.model.machine import usable_cores, usable_memory_bytes
from bonsaiq.worker.model.tower import tower_bytes

LARGEST_DEFAULT_CONTEXT = 32_768
# A default context below this would refuse most chats, so a machine that small is told so at start.
SMALLEST_DEFAULT_CONTEXT = 512
# Past this many prompt rows, a larger step is no faster.
PREFILL_ROWS = 256
# A step shares its rows out among the experts, and each needs about this many to be multiplied at full speed.
ROWS_PER_EXPERT, MOST_PREFILL_ROWS = 128, 2048
# A step of an embedding model or a reranker. Another tenant's query waits for one.
ENCODE_ROWS = 512
LARGEST_DEFAULT_TEXT = 8192
# Past this many, drafts cost more than they can gain.
MOST_DRAFT_ROWS_IN_A_STEP = 256
# By default each slot has a checkpoint, more come with the context, and a model whose states are small gets many.
TOKENS_PER_CHECKPOINT = 8192
CHEAP_CHECKPOINT_BYTES = 128 * 2**20
MOST_DEFAULT_CHECKPOINTS = 256
# Python, the tokenizer and compiled grammars. On a GPU: graphs, and what the driver adds to each allocation.
PROCESS_BYTES = 512 * 2**20
# A BERT's process has no grammars, and beside Python only the tokenizer, which a large vocabulary makes large.
BERT_PROCESS_BYTES, BERT_BYTES_PER_TOKEN = 128 * 2**20, 2048
# Of the vocabulary, for each job: one with a constraint may draw on a thread of its own.
SAMPLER_BYTES_PER_TOKEN = 28
# The prompt store holds one state and four windows: reads, writes, and the encrypted copies that its threads work on.
STORE_WINDOW_BYTES, STORE_WINDOW_PAGES, STORE_WINDOWS = 32 * 2**20, 6, 4
# Beside its spare state, the owner of a split prefill holds copies of states that are settling, the rows since the last
# one that did, and what waits for the wire.
SPLIT_STATES, SPLIT_ROWS, SPLIT_WIRE_BYTES = 2, 2560, 32 * 2**20


@dataclass(frozen=True)
class MemoryPlan:
    ctx_size: int
    # Slots and parking places. Each has a recurrent state and pages for a whole context, so none ever lacks one.
    states: int
    # Further recurrent states, for checkpoints alone.
    checkpoints: int
    kv_type: KvType
    threads: int
    max_rows: int
    max_logit_rows: int
    max_draft_rows: int
    draft_head: bool
    weight_bytes: int
    reads: WeightReads
    sizes: Sizes
    process_bytes: int
    available_bytes: int
    # Whose memory all these bytes are.
    device: Device = "cpu"
    # Whether there is room for a prompt store's buffers.
    stores: bool = False
    # Whether there is room for split prefill. No worker's share of the layers may begin after `last_cut`.
    splits: bool = False
    last_cut: int = 0
    # The first layers, to which a tower adds rows. A prompt's owner keeps them.
    image_layers: int = 1
    # The vision tower, with what jobs hold of their images. A GPU's plan leaves it out, since it runs on the CPU.
    tower_bytes: int = 0
    # How many times a layer's weights outnumber those that one row passes.
    sparsity: float = 1.0
    # The FFNs' part of what a row takes in the layers, if another worker can run one. Otherwise 0.
    ffn_share: float = 0.0

    @property
    def recurrent(self) -> bool:
        return self.sizes.state_bytes > 0

    @property
    def pages(self) -> int:
        return self.states * -(-self.ctx_size // PAGE_TOKENS)

    @property
    def kv_bytes(self) -> int:
        return self.pages * self.sizes.page_bytes

    @property
    def spare_state(self) -> int:
        """That of a split prefill, after all that the cache hands out."""
        return self.states + self.checkpoints

    @property
    def state_bytes(self) -> int:
        return (self.spare_state + self.splits) * self.sizes.state_bytes + self.states * self.sizes.draft_log_bytes

    @property
    def store_window_bytes(self) -> int:
        return max(STORE_WINDOW_BYTES, STORE_WINDOW_PAGES * self.sizes.page_bytes)

    @property
    def store_bytes(self) -> int:
        """Part of `process_bytes`, for a worker that has a prompt store."""
        return self.sizes.state_bytes + STORE_WINDOWS * self.store_window_bytes

    @property
    def total_bytes(self) -> int:
        engine_bytes = self.weight_bytes + self.kv_bytes + self.state_bytes + self.sizes.scratch_bytes
        return engine_bytes + self.tower_bytes + self.process_bytes

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.available_bytes

    @property
    def largest_context(self) -> int:
        spare_bytes = self.available_bytes - (self.total_bytes - self.kv_bytes)
        return max(0, spare_bytes // max(1, self.states * self.sizes.page_bytes) * PAGE_TOKENS)

    @property
    def capacity(self) -> Capacity:
        return Capacity(
            self.kv_type,
            self.threads,
            self.max_rows,
            self.max_logit_rows,
            pages=self.pages,
            states=self.spare_state + self.splits,
            weight_bytes=self.weight_bytes,
            drafting_states=self.states,
            max_draft_rows=self.max_draft_rows,
            device=self.device,
        )

    @property
    def advice(self) -> str:
        """For a plan that does not fit."""
        blind = ", or --mmproj none" if self.tower_bytes else ""
        if self.largest_context:
            return f"use --ctx-size {self.largest_context} or less, or fewer slots or parking places{blind}"
        return f"use fewer slots, parking places or checkpoints, or a smaller model{blind}"

    def require_fit(self) -> None:
        if not self.fits:
            memory = "memory" if self.device == "cpu" else "GPU memory"
            raise ModelError(
                f"the model with {self.states} contexts of {self.ctx_size:,} tokens needs {self.total_bytes:,} bytes "
                f"of {memory}, but {self.available_bytes:,} are available; {self.advice}"
            )


def plan_memory(
    model: Model,
    *,
    slots: int,
    parking_places: int,
    ctx_size: int | None,
    threads: int | None,
    kv_type: KvType,
    checkpoints: int | None = None,
    max_draft_rows: int = 0,
    share: float = 1.0,
    memory_limit: int | None = None,
    device: Device = "cpu",
    stores: bool | None = False,
    splits: bool = False,
) -> MemoryPlan:
    """`share` is this worker's part of the machine's cores and memory. The plan may not fit: ask it.

    With `stores` None it has a prompt store if that takes nothing from the context. With `splits` it has room for
    split prefill if that takes nothing from anything else.
    """
    if model.card.encoder and device != "cpu":
        raise ModelError(f"{model.card.name} needs vectors, which no GPU kernel gives; use --device cpu")
    if model.tower and model.tower.spec.deepstack and device != "cpu":
        raise ModelError(
            f"{model.card.name} adds images to later layers, which no GPU kernel does; use --mmproj none, "
            "or --device cpu"
        )
    model = model if max_draft_rows else without_draft_head(model)
    threads = threads or max(1, int(usable_cores() * share + 1e-9))
    decode_rows = slots + min(slots * max_draft_rows, MOST_DRAFT_ROWS_IN_A_STEP)
    tensor_bytes = {name: _tensor_bytes(model, name, device) for name in model.tensors}
    capacity = Capacity(
        kv_type, threads, prefill_rows(model) + decode_rows, decode_rows, max_draft_rows=max_draft_rows, device=device
    )
    states, context = slots + parking_places, ctx_size or min(model.card.trained_context, LARGEST_DEFAULT_CONTEXT)
    job_bytes = states * model.architecture.vocab_size * SAMPLER_BYTES_PER_TOKEN
    if model.card.encoder:
        # Its own limit stands, since one --ctx-size may also be meant for a chat model.
        context = min(model.card.trained_context, ctx_size or LARGEST_DEFAULT_TEXT)
        whole_text = context * model.architecture.both_ways
        capacity = Capacity(kv_type, threads, max(ENCODE_ROWS, whole_text), 1, device=device)
        job_bytes = states * whole_text * model.architecture.width * 4  # a long text's rows, between its steps
        states, stores = 0 if whole_text else states, False
    plan = MemoryPlan(
        ctx_size=context,
        states=states,
        checkpoints=checkpoints or 0,
        kv_type=kv_type,
        threads=threads,
        max_rows=capacity.max_rows,
        max_logit_rows=capacity.max_logit_rows,
        max_draft_rows=capacity.max_draft_rows,
        draft_head=model.architecture.draft_head is not None,
        sizes=measure(engine_geometry(model), capacity),
        process_bytes=_process_bytes(model) + (job_bytes if device == "cpu" else 0),
        weight_bytes=sum(tensor_bytes.values()),
        reads=WeightReads.of(model, tensor_bytes),
        tower_bytes=tower_bytes(model, threads, states, capacity.max_rows) if device == "cpu" else 0,
        available_bytes=_available_bytes(device, share, memory_limit or math.inf),
        device=device,
    )
    storing = replace(plan, stores=True, process_bytes=plan.process_bytes + plan.store_bytes * (device == "cpu"))
    if stores or (stores is None and (storing.fits or device != "cpu")):
        plan = storing
    if ctx_size is None and states and not plan.fits:
        plan = replace(plan, ctx_size=min(plan.ctx_size, max(plan.largest_context, SMALLEST_DEFAULT_CONTEXT)))
    if checkpoints is None and plan.recurrent:
        plan = replace(plan, checkpoints=_default_checkpoints(plan, slots))
    return _with_splitting(plan, model) if splits and device == "cpu" and not model.card.encoder else plan


def _process_bytes(model: Model) -> int:
    if model.architecture.both_ways:
        return BERT_PROCESS_BYTES + BERT_BYTES_PER_TOKEN * model.architecture.vocab_size
    return PROCESS_BYTES


def _with_splitting(plan: MemoryPlan, model: Model) -> MemoryPlan:
    architecture = model.architecture
    buffer_bytes = SPLIT_STATES * plan.sizes.state_bytes + SPLIT_ROWS * 4 * architecture.width + SPLIT_WIRE_BYTES
    ffns = [layer.ffn for layer in architecture.layers]
    sparsity = max((ffn.count / ffn.used for ffn in ffns if isinstance(ffn, Experts)), default=1.0)
    splitting = replace(
        plan,
        splits=True,
        last_cut=architecture.last_cut,
        image_layers=1 + len(model.tower.spec.deepstack) if model.tower else 1,
        sparsity=sparsity,
        ffn_share=0.0 if architecture.layer_input_width else _ffn_share(model, sparsity),
        process_bytes=plan.process_bytes + buffer_bytes,
    )
    # The owner keeps its layers before the last cut, and a partner needs one more.
    return splitting if splitting.fits and architecture.last_cut > splitting.image_layers else plan


def _ffn_share(model: Model, sparsity: float) -> float:
    weights = {name: each.rows * each.columns for name, each in model.tensors.items() if name.startswith("blk.")}
    ffns = sum(count / (sparsity if "_exps" in name else 1) for name, count in weights.items() if ".ffn_" in name)
    return ffns / (ffns + sum(count for name, count in weights.items() if ".ffn_" not in name))


def prefill_rows(model: Model) -> int:
    experts = [layer.ffn for layer in model.architecture.layers if isinstance(layer.ffn, Experts)]
    wanted = max((ROWS_PER_EXPERT * each.count // each.used for each in experts), default=0)
    return max(PREFILL_ROWS, min(wanted, MOST_PREFILL_ROWS))


def _tensor_bytes(model: Model, name: str, device: Device) -> int:
    layout = tensor_layout(model, name)
    return layout.loaded_bytes if device == "cpu" else layout.gpu_bytes


def _available_bytes(device: Device, share: float, limit: float) -> int:
    if device == "cpu":
        return int(min(usable_memory_bytes(), limit) * share)
    free_bytes, total_bytes = open_gpu().memory()
    return min(free_bytes, int(min(total_bytes, limit) * share))


def _default_checkpoints(plan: MemoryPlan, slots: int) -> int:
    each_bytes = plan.sizes.state_bytes
    wanted = max(slots, plan.states * (plan.ctx_size // TOKENS_PER_CHECKPOINT), CHEAP_CHECKPOINT_BYTES // each_bytes)
    return max(0, min(wanted, MOST_DEFAULT_CHECKPOINTS, (plan.available_bytes - plan.total_bytes) // each_bytes))
