"""Flags and files as people write them do what was meant, or are refused by name."""

import json

import pytest
import safetensors.torch
import torch

from harness import Server, refusal_to_start

pytestmark = pytest.mark.once


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        b"--data_dir=my data\r\n--cpu_threads=3\r\n",
        b"\xef\xbb\xbf--data_dir=my data\n--cpu_threads=3",
        b"  --data_dir=my data \t\n\n# A comment.\n--cpu_threads=3 \n",
        b"--data_dir=\"my data\"\n--cpu_threads='3'\n",
        b"--data_dir=~/my data\n--cpu_threads=3\n",
        b"--data_dir=other\n--data_dir=my data\n--cpu_threads=3\n",
    ],
)
def test_a_flag_file_means_what_its_clean_form_does(home, text):
    (home / "flags").write_bytes(text)
    (home / "empty").touch()
    with Server("--flagfile=~/flags,empty") as server, server.connect() as client:
        assert client.describe().devices["cpu:0"].description.endswith("3 threads")
    assert sorted(path.name for path in home.iterdir()) == ["empty", "flags", "my data"]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (b"--data_dir=d  # Checkpoints.", "a line of its own"),
        (b"--data_dir=d --cpu_threads=1", "a line of its own"),
        (b"--data_dir=d \\\n", "a line of its own"),
        (b"--data_dir d", "a line of its own"),
        (b"--data_dir=", "--data_dir is empty"),
        (b"--token_file= ", "--token_file is empty"),
        (b"--data_dir=$HOME/d", "only a shell"),
        (b"--data_dir=runs-$USER", "only a shell"),
        (b"--data_dir='d # Checkpoints.'", "only a shell"),
        ("--data_dir=“d”".encode(), "only a shell"),
        (b"--load=,", "--load is empty"),
        (b"--data_dir=~bob/d", "only a shell"),
        (b'--data_dir="d', "only a shell"),
        (b"--pools=a=cpu:0\n--pools=b=cpu:0", "--pools is given twice"),
        (b"--flagfile=flags", "names itself"),
        ("--data_dir=d".encode("utf-16"), "UTF-16"),
    ],
)
def test_an_unclear_flag_is_refused_and_makes_no_folder(home, text, says):
    (home / "flags").write_bytes(text)
    assert says in refusal_to_start("--flagfile=flags")
    assert [path.name for path in home.iterdir()] == ["flags"]


def test_a_flag_is_not_taken_for_the_value_of_the_one_before_it(home):
    assert "--data_dir is empty" in refusal_to_start("--data_dir", "--checkpoint_interval=1m")


def test_a_folder_that_is_there_as_it_is_written_is_the_one_meant(home):
    (home / "~/d").mkdir(parents=True)
    with Server("--data_dir=~/d"):
        assert [path.parent for path in home.rglob(".lossd-lock")] == [home / "~/d"]


@pytest.fixture
def model(home):
    """A sharded model's folder, as transformers saves it, with one tensor in FP8."""
    shards = {
        "model-00001-of-00002.safetensors": {
            "embed.weight": torch.ones(2, 2),
            "layer.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
        },
        "model-00002-of-00002.safetensors": {"lm_head.weight": torch.full((2, 2), 3.0).bfloat16()},
    }
    (home / "model").mkdir()
    for file, tensors in shards.items():
        safetensors.torch.save_file(tensors, home / "model" / file)
    index = {"weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
    (home / "model/model.safetensors.index.json").write_text(json.dumps(index), "utf-8-sig")
    return home / "model"


@pytest.mark.parametrize(
    ("source", "sums"),
    [
        ("~/model/", {"embed.weight": 4, "lm_head.weight": 12}),
        ("model/model.safetensors.index.json", {"embed.weight": 4, "lm_head.weight": 12}),
        ("model:lm_head.weight, model:embed.weight", {"embed.weight": 4, "lm_head.weight": 12}),
        ("model/model-00001-of-00002.safetensors", {"embed.weight": 4}),
    ],
)
def test_load_takes_a_models_folder_its_index_or_a_file_with_fp8(model, source, sums):
    with Server(f"--load={source}") as server, server.connect() as client:
        assert {resident.name: resident.numpy().sum() for resident in client.list()} == sums


def test_load_names_what_it_cannot_take(model, home):
    assert "F8_E4M3" in refusal_to_start("--load=model:layer.weight")
    assert "no .safetensors file" in refusal_to_start(f"--load={home}")
    (model / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002" in refusal_to_start("--load=model")
