"""Images through the API's prompt, the tower and the model, against the recordings of record_towers.py."""

from dataclasses import replace

import numpy as np
import pytest

from bonsaiq.models.load import load_model
from bonsaiq.protocol.images import Tile
from bonsaiq.worker.images.encoding import encode
from bonsaiq.worker.model import loading, memory_plan, tower
from bonsaiq.worker.model.geometry import tensor_layout
from bonsaiq.worker.model.loading import load_tower
from tests.support import pictures
from tests.support.paths import DATA, SMOLVLM
from tests.support.projector_shape import projector_tensors, write_seeing_bonsai
from tests.support.seeing import job_of, opened, reply_logprobs

TOWERS = DATA / "towers"


def compared(loaded, content, name):
    """The recording, and our log-probabilities of the tokens that it lists for each step."""
    recorded, job = np.load(TOWERS / f"{name}.npz"), job_of(loaded.card, content)
    assert list(job.prompt) == recorded["prompt"].tolist()
    return recorded, np.take_along_axis(
        reply_logprobs(loaded, job, recorded["reply"].tolist()), recorded["top"], axis=1
    )


def errors(recorded, logprobs):
    return np.abs(recorded["logprobs"] - logprobs)[recorded["logprobs"] > -5]


def divergence(recorded, logprobs):
    """Summed over the steps, in a form that the tokens left out cannot make negative."""
    gaps = recorded["logprobs"] - logprobs
    return (np.exp(recorded["logprobs"]) * (gaps + np.expm1(-gaps))).sum()


@pytest.mark.parametrize("name", ["qwen35", "qwen3vl"])
def test_two_images_and_the_text_after_them(name):
    converted, folder = load_model(str(TOWERS / f"{name}.gguf")), load_model(str(TOWERS / name))

    def gaps(language, seeing):
        # The folder's card, since a GGUF file does not say how far small images are stretched.
        with opened(replace(language, tower=seeing.tower, card=folder.card), kv_type="f16") as loaded:
            return errors(*compared(loaded, pictures.two_pictures(), name))

    assert (in_f16 := gaps(converted, converted)).mean() < 0.003 and in_f16.max() < 0.01
    # A folder becomes Q8_0. This is the bound of test_a_folder_as_q8_0, since these logits have a spread of 1 or more.
    assert gaps(folder, folder).mean() < 0.03
    # Nearly all of that arises in the language model: a Q8_0 tower alone stays within the bounds for float weights.
    assert (of_the_tower := gaps(converted, folder)).mean() < 0.01 and of_the_tower.max() < 0.1


@pytest.mark.slow
def test_smolvlm_reads_a_word_and_loses_as_little_as_a_text_model():
    """A text model at Q8_0 may lose 1.5 times what llama.cpp does with the same weights."""
    with opened(SMOLVLM) as loaded:
        runs = {name: compared(loaded, each, f"smolvlm-{name}") for name, each in pictures.smolvlm_questions().items()}
        recorded, logprobs = runs["word"]
        likeliest = recorded["top"][np.arange(len(logprobs)), logprobs.argmax(axis=1)]
        assert loaded.tokenizer.decode(likeliest.tolist()) == f" {pictures.WORD}<end_of_utterance>"
    ours = sum(divergence(*run) for run in runs.values())
    assert ours < 1.5 * sum(divergence(recorded, recorded["llama_cpp"]) for recorded, _ in runs.values())


@pytest.mark.slow
def test_smolvlm_in_floats_meets_saplings_bounds(monkeypatch):
    for module in (loading, memory_plan, tower):
        monkeypatch.setattr(module, "tensor_layout", lambda *named: replace(tensor_layout(*named), to_q8=False))
    with opened(SMOLVLM, kv_type="f16") as loaded:
        gaps = errors(*compared(loaded, pictures.smolvlm_questions()["shapes"], "smolvlm-shapes"))
    assert gaps.mean() < 0.01 and gaps.max() < 0.1


@pytest.mark.slow
def test_a_projector_of_bonsais_exact_shape(tmp_path):
    path, projector = write_seeing_bonsai(tmp_path, layers=4, vocab=1024)
    try:
        model = load_model(str(path))
        # The published file has 629,246,976 bytes, of which 19,648 are its header.
        data_offset = model.tower.tensors["projection.0.weight"].offset
        assert (len(projector_tensors()), projector.stat().st_size - data_offset) == (334, 629_246_976 - 19_648)
        assert model.tower.spec.sections == (11, 11, 10)
        loaded = load_tower(model, threads=1)
    finally:
        projector.unlink()
    work = encode(loaded, Tile.of(np.asarray(pictures.noise(224, 128)), 32))
    with pytest.raises(StopIteration) as done:
        while True:
            next(work)
    loaded.engine.close()
    [ours], theirs = done.value.value[..., ::40], np.load(TOWERS / "projector.npz")["rows"]
    # Half of what Q8_0 may cost a text model's logits, and far less than the rows differ by.
    assert np.abs(ours - theirs).mean() < 0.015 * theirs.std() < 0.1 * theirs.std(axis=0).mean()
