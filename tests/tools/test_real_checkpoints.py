"""`dlio diff` and `dlio dedup` on what frameworks write."""

import os
import pickle
import warnings
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import TINY

WEIGHTS = {name: np.random.default_rng(seed).standard_normal((300, 50)).astype("f4") for seed, name in enumerate("abc")}


def changed():
    weights = {name: array.copy() for name, array in WEIGHTS.items()}
    weights["b"][7, 3] += 0.5
    return weights


def only_change(done):
    (difference,) = done.json["differences"]
    return done.status, difference["tensor"], difference["differing_elements"], difference["first_element"]


@pytest.mark.slow
def test_pt_files_go_tensor_by_tensor(dlio, tmp_path):
    torch = pytest.importorskip("torch")

    def save(name, weights, step=1):
        tensors = {key: torch.nn.Parameter(torch.from_numpy(array)) for key, array in weights.items()}
        views = {
            "column": tensors["a"].t(),
            "rows": tensors["a"][5:].bfloat16(),
            "small": tensors["c"].to(torch.float8_e4m3fn),
        }
        torch.save(
            {"model": torch.nn.ParameterDict(tensors).state_dict(), "views": views, "step": step}, tmp_path / name
        )
        return name

    assert dlio("diff", save("step_10.pt", WEIGHTS), save("step_100.pt", WEIGHTS)).status == 0
    assert only_change(dlio("diff", "step_10.pt", save("other.pt", changed()), "--json")) == (1, "model.b", 1, 353)
    assert dlio("diff", "step_10.pt", "other.pt", "--tolerance", "0.6").status == 0
    assert "1 against 2" in dlio("diff", "step_10.pt", save("later.pt", WEIGHTS, step=2)).out
    stored = dlio("dedup", "step_10.pt", "step_100.pt", "other.pt", "--chunk-size", "4KiB", "--json").json["basic"]
    assert [entry["stored_chunks"] for entry in stored[1:]] == [0, 1]


@pytest.mark.slow
def test_a_distributed_checkpoint_is_the_same_however_it_is_sharded(runner, dlio, tmp_path):
    torch = pytest.importorskip("torch")
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    assert runner.checkpoints(1, 0, TINY | {"run.engine": "dcp", "run.scale": 0.01}, ranks=2).status == 0
    sharded = runner.data / "global_epoch1_step1"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp_to_torch_save(sharded, tmp_path / "whole.pt")
        state = torch.load(tmp_path / "whole.pt")
        dcp.save(state, checkpoint_id=tmp_path / "one", no_dist=True)
    assert dlio("diff", sharded, "one").status == 0
    assert dlio("dedup", sharded, "one", "--json").json["list"][1]["stored_bytes"] == 0


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_files(dlio, tmp_path, save):
    np.savez(tmp_path / "first.npz", **WEIGHTS)
    save(tmp_path / "second.npz", **dict(reversed(changed().items())))
    assert only_change(dlio("diff", "second.npz", "first.npz", "--json", "--chunk-size", "1KiB")) == (1, "b", 1, 353)
    (tmp_path / "second.npz").write_bytes((tmp_path / "second.npz").read_bytes()[:-99])
    dlio("diff", "first.npz", "second.npz").error(2, "damaged")


def test_shards_may_be_cut_elsewhere(dlio, tmp_path):
    for folder, weights, shards in (("x", WEIGHTS, ["ab", "c"]), ("y", changed(), ["a", "c", "b"])):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "model.safetensors.index.json").write_text(str(shards))
        for number, names in enumerate(shards, start=1):
            save_file(
                {name: weights[name] for name in names},
                tmp_path / folder / f"model-{number:05}-of-{len(shards):05}.safetensors",
            )
    assert only_change(dlio("diff", "x", "y", "--json")) == (1, "b", 1, 353)
    assert dlio("dedup", "x", "y", "--chunk-size", "4KiB", "--json").json["basic"][1]["stored_bytes"] == 4096


def test_a_files_pickled_code_is_never_run(dlio, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(tmp_path / "hostile.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"payload": Hostile()}))
    assert dlio("diff", "hostile.pt", "hostile.pt").status == dlio("dedup", "hostile.pt").status == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_equal_tensors_are_equal_in_any_format_and_a_conjugate_is_not(dlio, tmp_path):
    torch = pytest.importorskip("torch")
    save_file(WEIGHTS, tmp_path / "w.safetensors")
    torch.save({name: torch.from_numpy(array) for name, array in WEIGHTS.items()}, tmp_path / "w.pt")
    assert dlio("diff", "w.pt", "w.safetensors").status == 0
    torch.save(torch.tensor([1 + 2j]), tmp_path / "z.pt")
    torch.save(torch.tensor([1 + 2j]).conj(), tmp_path / "conjugate.pt")
    assert dlio("diff", "z.pt", "conjugate.pt").status == 1
