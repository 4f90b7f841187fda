"""The supported architectures. All run on one forward pass, and differ only by these switches and their sizes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    # As general.architecture in a GGUF file.
    name: str
    # As model_type in a config.json.
    model_types: tuple[str, ...]
    attention_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False
    # Some layers are DeltaNet, and an MTP head may follow.
    hybrid: bool = False
    # The converter reorders query and key rows, so that RoPE turns neighbours.
    gguf_rope_adjacent: bool = False
    gguf_ffn_norm: str = "ffn_norm"
    # What a checkpoint leaves out of its norms' weights. The converter adds it.
    checkpoint_norm_offset: float = 0.0

    def gguf_name(self, name: str) -> str:
        """What a GGUF file calls one of `Model.tensors`."""
        return name.replace("ffn_norm", self.gguf_ffn_norm)


FAMILIES = {
    family.name: family
    for family in (
        Family("llama", ("llama",), gguf_rope_adjacent=True),
        Family("qwen2", ("qwen2",), attention_bias=True),
        Family("qwen3", ("qwen3",), qk_norm=True),
        Family(
            "qwen35",
            ("qwen3_5", "qwen3_5_text"),
            qk_norm=True,
            gated_attention=True,
            hybrid=True,
            gguf_ffn_norm="post_attention_norm",
            checkpoint_norm_offset=1.0,
        ),
    )
}
