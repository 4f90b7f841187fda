"""Every known syntax. The first that fits a template is used, so the more particular stand first."""

from bonsaiq.api.chat.formats import (
    apertus,
    apriel,
    cohere,
    deepseek,
    gemma,
    gigachat,
    glm,
    granite,
    harmony,
    hermes,
    kimi,
    lfm,
    llama,
    mistral,
    qwen,
)

FALLBACK_CALLS = hermes.CALLS

CALL_SYNTAXES = (
    qwen.CALLS,
    qwen.SEED_CALLS,
    hermes.CALLS,
    glm.CALLS,
    mistral.CALLS,
    mistral.SMALL_CALLS,
    mistral.NEMO_CALLS,
    harmony.CALLS,
    gemma.CALLS,
    deepseek.R1_CALLS,
    deepseek.V3_1_CALLS,
    deepseek.V3_2_CALLS,
    deepseek.V4_CALLS,
    granite.CALLS,
    lfm.CALLS,
    kimi.CALLS,
    cohere.CALLS,
    cohere.R_PLUS_CALLS,
    apriel.CALLS,
    apertus.CALLS,
    gigachat.CALLS,
    gigachat.V3_CALLS,
    llama.FIREFUNCTION_CALLS,
    llama.FUNCTIONARY_3_1_CALLS,
    llama.FUNCTIONARY_3_2_CALLS,
    llama.CALLS,
)

THOUGHT_SYNTAXES = (
    granite.THOUGHT,
    granite.V3_2_THOUGHT,
    hermes.THOUGHT,
    harmony.THOUGHT,
    gemma.THOUGHT,
    mistral.THOUGHT,
    qwen.SEED_THOUGHT,
    cohere.THOUGHT,
    apriel.THOUGHT,
    apertus.THOUGHT,
)
