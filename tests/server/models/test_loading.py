import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmref.errors import UserError
from mmref.server.models.checkpoint import Checkpoint
from mmref.server.models.device import place_workers
from mmref.server.models.download import find_checkpoint
from mmref.server.models.loading import load_model

CPU = torch.device("cpu")


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llava"), tmp_path / "model")


def test_a_missing_weight_stops_the_stage_that_needs_it_and_no_other(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: weight for name, weight in weights.items() if "linear_1.weight" not in name},
        folder / "model.safetensors",
    )
    with pytest.raises(UserError, match=r"lacks 1 of the model's weights, such as .*linear_1\.weight"):
        load_model(Checkpoint(folder), {"encoder"}, CPU, torch.float32)
    assert load_model(Checkpoint(folder), {"language"}, CPU, torch.float32).get_decoder().layers


def test_an_unknown_architecture_is_refused_and_its_code_is_not_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoConfig": "custom.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert Checkpoint(find_checkpoint(str(folder))).family.name == "LLaVA 1.5"
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "novel"}))
    with pytest.raises(UserError, match="does not serve the model type 'novel'"):
        find_checkpoint(str(folder))
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("requested", "gpus", "devices"),
    [
        ("auto", 0, "cpu cpu cpu"),
        ("auto", 1, "cuda:0 cuda:0 cuda:0"),
        ("cuda", 2, "cuda:0 cuda:1 cuda:0"),
        ("auto", 8, "cuda:0 cuda:1 cuda:2"),
        ("cpu", 8, "cpu cpu cpu"),
        ("CPU, cuda:3", 4, "cpu cuda:3 cpu"),
    ],
)
def test_workers_are_dealt_out_over_the_devices(requested, gpus, devices):
    assert " ".join(map(str, place_workers(requested, 3, gpus))) == devices


@pytest.mark.parametrize(("requested", "gpus"), [("cuda", 0), ("cuda:2", 2), ("tpu", 1), ("", 1)])
def test_a_device_that_is_not_there_is_refused(requested, gpus):
    with pytest.raises(UserError, match="--device"):
        place_workers(requested, 1, gpus)
