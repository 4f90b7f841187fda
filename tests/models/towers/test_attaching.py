"""Finding a model's tower, fetching it, and refusing one that does not fit."""

import json
import re
import shutil
import subprocess

import gguf
import pytest
from huggingface_hub import constants

from bonsaiq.models.identity import model_digest, tower_digest
from bonsaiq.models.load import load_model
from bonsaiq.models.towers.finding import find_projector
from bonsaiq.protocol.errors import ModelError
from bonsaiq.worker.model.memory_plan import plan_memory
from tests.models.hub.conftest import hub  # noqa: F401
from tests.support.gguf_writer import TensorRecord, write_gguf
from tests.support.paths import DATA, SAPLING, TINY_VISION
from tests.support.service import BONSAIQ

MODEL, PROJECTOR = DATA / "towers/qwen35.gguf", DATA / "towers/mmproj-qwen35.gguf"
BONSAI = "Ternary-Bonsai-2-27B-"


@pytest.mark.parametrize(
    ("model", "others", "found"),
    [
        (BONSAI + "PQ2_0", [BONSAI + "mmproj-BF16", BONSAI + "mmproj-Q8_0", "other-Q4_0"], BONSAI + "mmproj-Q8_0"),
        ("Qwen3.5-9B-UD-Q4_K_XL", ["Qwen3.5-9B-Q8_0", "mmproj-BF16", "mmproj-F16", "mmproj-F32"], "mmproj-F16"),
        ("A-4B-Q4_K_M-00001-of-00002", ["MMPROJ-a-4b-f16", "mmproj-A-8B-Q8_0"], "MMPROJ-a-4b-f16"),
        ("A-4B.i1-IQ4_XS", ["A-4B.mmproj-f16", "B-Q8_0"], "A-4B.mmproj-f16"),
        ("A-4B-Q8_0", ["mmproj-model-f16", "mtp-A-4B-Q8_0"], "mmproj-model-f16"),
        ("A-4B-Q8_0", ["B-4B-Q8_0", "mmproj-F16"], None),
        ("A-4B-Q8_0", ["mmproj-B-4B-F16"], None),
    ],
)
def test_only_a_projector_that_can_only_be_the_models_is_taken(model, others, found):
    files = [f"{name}.gguf" for name in (model, *others)]
    assert find_projector(files[0], files) == (found and f"{found}.gguf")


def test_a_tower_changes_nothing_of_the_language_model():
    for spec in (MODEL, TINY_VISION):
        seeing, blind = load_model(str(spec)), load_model(str(spec), mmproj="None")
        assert seeing.card.images.max_tokens == 1024 and seeing.tower.spec.sections == (3, 3, 2)
        assert blind.tower is None and blind.card == seeing.card.model_copy(update={"images": None})
        assert model_digest(seeing) == model_digest(blind)


def test_a_checkpoints_settings_are_part_of_its_tower(tmp_path):
    folder = shutil.copytree(TINY_VISION, tmp_path / "model")
    before, path = tower_digest(load_model(str(folder)).tower), folder / "preprocessor_config.json"
    settings = json.loads(path.read_text()) | {"image_mean": [0.25, 0.5, 0.75]}
    path.unlink()
    (folder / "processor_config.json").write_text("\ufeff" + json.dumps({"image_processor": settings}) + "\r\n")
    tower = load_model(str(folder)).tower
    assert tower.spec.mean == (0.25, 0.5, 0.75) and tower_digest(tower) != before
    path.write_text(json.dumps({"image_std": [0, 1, 1]}))
    with pytest.raises(ModelError, match=r"image_std is 0, but .*--mmproj none"):
        load_model(str(folder))


def test_the_projector_is_fetched_with_the_model_and_a_cached_model_needs_no_network(hub, monkeypatch, caplog):  # noqa: F811
    hub.repos["acme/eye"] = {"eye-F16.gguf": MODEL.read_bytes(), "mmproj-F32.gguf": b"-"}
    hub.repos["acme/eye"]["mmproj-F16.gguf"] = PROJECTOR.read_bytes()
    assert load_model("acme/eye", mmproj="none").tower is None and hub.downloads == ["eye-F16.gguf"]
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert load_model("acme/eye").tower is None and "going on without 'mmproj-F16.gguf'" in caplog.text
    assert load_model("acme/eye").tower and hub.downloads[1:] == ["mmproj-F16.gguf"]
    hub.requests = 0
    assert load_model("acme/eye").tower and hub.requests == 0


def test_a_checkpoint_from_the_hub_has_its_preprocessors_settings(hub):  # noqa: F811
    hub.repos["acme/eye"] = {path.name: path.read_bytes() for path in TINY_VISION.iterdir()}
    assert load_model("acme/eye").card.images.min_tokens == 12


def rewritten(path, rename=lambda name: name, **changes):
    reader = gguf.GGUFReader(PROJECTOR)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF")}
    tensors = {
        rename(each.name): TensorRecord(each.data.shape, each.tensor_type, each.n_bytes, lambda data=each.data: data)
        for each in reader.tensors
    }
    return str(write_gguf(path, metadata | {f"clip.{key}": value for key, value in changes.items()}, tensors))


def test_an_early_converters_names_are_put_right(tmp_path):
    def swapped(name):
        return name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")

    old, new = (load_model(str(MODEL), mmproj=file).tower for file in (rewritten(tmp_path / "p", swapped), None))
    assert all((old.tensors[name].read() == tensor.read()).all() for name, tensor in new.tensors.items())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"projector_type": "gemma3"}, "the projector type 'gemma3' is not supported"),
        ({"projector_type": "idefics3"}, "it is the projector of a llama model"),
        ({"vision.projection_dim": 64}, "a model of width 64, not 32"),
        ({"vision.block_count": 4}, "tensor v.blk.3.ln1.weight is missing"),
        ({"vision.block_count": 2}, "tensor 'v.blk.2.attn_out.bias' is not supported"),
        ({"vision.attention.head_count": 3}, "cannot be shared evenly among 3 heads"),
        ({"vision.image_size": 24}, "v.position_embd.weight has shape"),
        ({"vision.image_mean": [0.5]}, "must be three numbers"),
        ({"vision.is_deepstack_layers": [False, False, True]}, "last layer"),
    ],
)
def test_a_projector_that_does_not_fit(tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        load_model(str(MODEL), mmproj=rewritten(tmp_path / "p.gguf", **changes))


def test_files_that_are_no_projector_of_this_model(tmp_path):
    for model, file, cause in [
        (MODEL, MODEL, "it is not a vision projector"),
        (MODEL, tmp_path / "absent.gguf", "absent.gguf: it is missing"),
        (MODEL, tmp_path, "it is not a regular file"),
        (SAPLING, PROJECTOR, "with the control tokens|width 32"),
    ]:
        with pytest.raises(ModelError, match=cause):
            load_model(str(model), mmproj=str(file))
    (tmp_path / PROJECTOR.name).write_bytes(PROJECTOR.read_bytes()[:-999])
    with pytest.raises(ModelError, match=r"mmproj-qwen35.gguf: it is truncated.*--mmproj none"):
        load_model(shutil.copy(MODEL, tmp_path))


def test_a_gpu_refuses_deepstack_at_start_and_not_at_the_first_image():
    sizes = {"slots": 1, "parking_places": 0, "ctx_size": 512, "threads": 1, "kv_type": "q8"}
    with pytest.raises(ModelError, match=r"adds images to later layers.*--mmproj none"):
        plan_memory(load_model(str(DATA / "towers/qwen3vl.gguf")), device="cuda", **sizes)


def test_inspect_shows_the_tower_and_plans_for_it():
    def inspect(*flags):
        shown = subprocess.check_output([*BONSAIQ, "inspect", MODEL, "--ctx-size", "512", *flags], text=True)
        sizes = dict(re.findall(r"(?m)^(Vision|Total)\D+([\d,]+)", shown))
        return shown, *(int(sizes.get(name, "0").replace(",", "")) for name in ("Vision", "Total"))

    (shown, tower, total), (_, none, blind_total) = inspect("--image-max-tokens", "99"), inspect("--mmproj", "none")
    assert "up to 99 tokens each" in shown and none == 0 < tower == total - blind_total
