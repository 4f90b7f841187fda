"""Images through the API's prompt, the tower and the model, against the recordings of record_towers.py."""

from dataclasses import replace

import numpy as np
import pytest

from bonsaiq.models.load import load_model
from bonsaiq.protocol.images import Tile
from bonsaiq.worker.images.encoding import encode
from bonsaiq.worker.model.loading import load_tower
from tests.support import pictures
from tests.support.bonsai_shape import bonsai_shape_parts
from tests.support.gguf_writer import write_gguf
from tests.support.paths import DATA, SMOLVLM
from tests.support.projector_shape import projector_tensors, write_projector_shape
from tests.support.seeing import job_of, opened, reply_logprobs

TOWERS = DATA / "towers"


def errors(loaded, job, name):
    """Of the log-probabilities that transformers has above -5, and the KL divergence of each step."""
    recorded = np.load(TOWERS / f"{name}.npz")
    assert list(job.prompt) == recorded["prompt"].tolist()
    ours = reply_logprobs(loaded, job, recorded["reply"].tolist())
    gaps = recorded["logprobs"] - np.take_along_axis(ours, recorded["top"], axis=1)
    shares = np.exp(recorded["logprobs"])
    return np.abs(gaps[recorded["logprobs"] > -5]), (shares * (gaps + np.expm1(-gaps))).sum(axis=1), ours.argmax(axis=1)


@pytest.mark.parametrize("name", ["qwen35", "qwen3vl"])
def test_two_images_and_the_text_after_them(name):
    converted, folder = load_model(str(TOWERS / f"{name}.gguf")), load_model(str(TOWERS / name))

    def gaps(language, seeing):
        # The folder's card, since a GGUF file does not say how far small images are stretched.
        with opened(replace(language, tower=seeing.tower, card=folder.card), kv_type="f16") as loaded:
            return errors(loaded, job_of(loaded.card, pictures.two_pictures()), name)[0]

    assert (in_f16 := gaps(converted, converted)).mean() < 0.003 and in_f16.max() < 0.01
    # A folder becomes Q8_0, which costs the language model more than the tower. Text models are held to the mean.
    assert (of_the_tower := gaps(converted, folder)).mean() < 0.03 and of_the_tower.max() < 0.15
    assert gaps(folder, folder).mean() < 0.03


@pytest.fixture(scope="module")
def smolvlm():
    with opened(SMOLVLM) as loaded:
        yield loaded


@pytest.mark.slow
@pytest.mark.parametrize("name", pictures.smolvlm_questions())
def test_smolvlm(smolvlm, name):
    gaps, divergence, likeliest = errors(
        smolvlm, job_of(smolvlm.card, pictures.smolvlm_questions()[name]), f"smolvlm-{name}"
    )
    print(name, gaps.mean(), gaps.max(), divergence.mean(), smolvlm.tokenizer.decode(likeliest.tolist()))
    # The bound of a text model at Q8_0: 1.5 times what llama.cpp loses on SmolLM2-135M.
    assert divergence.mean() < 1.5 * 0.00375
    if name == "word":
        assert pictures.WORD in smolvlm.tokenizer.decode(likeliest.tolist()).upper()


@pytest.mark.slow
def test_a_projector_of_bonsais_exact_shape(tmp_path):
    metadata, tensors = bonsai_shape_parts(layers=4, vocab=1024)
    metadata["tokenizer.ggml.tokens"][-3:] = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
    metadata["tokenizer.ggml.token_type"][-3:] = [3] * 3
    path = write_gguf(tmp_path / "Ternary-Bonsai-2-27B-PQ2_0.gguf", metadata, tensors, hollow=True)
    projector = write_projector_shape(tmp_path / "Ternary-Bonsai-2-27B-mmproj-Q8_0.gguf")
    try:
        model = load_model(str(path))
        # The published file has 629,246,976 bytes, of which 19,648 are its header.
        data_offset = model.tower.tensors["projection.0.weight"].offset
        assert (len(projector_tensors()), projector.stat().st_size - data_offset) == (334, 629_246_976 - 19_648)
        assert model.tower.spec.sections == (11, 11, 10)
        tower = load_tower(model, threads=1)
    finally:
        projector.unlink()
    work = encode(tower, Tile.of(np.asarray(pictures.noise(224, 128)), 32))
    with pytest.raises(StopIteration) as done:
        while True:
            next(work)
    tower.engine.close()
    [ours], theirs = done.value.value[..., ::40], np.load(TOWERS / "projector.npz")["rows"]
    # Half of what Q8_0 may cost a text model's logits, and far less than the rows differ by.
    assert np.abs(ours - theirs).mean() < 0.015 * theirs.std() < 0.1 * theirs.std(axis=0).mean()
