"""Generated files, held against each format's own library; and the loader on good and damaged ones."""

import csv
import os
import signal
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import SAMPLES, files_in, flip_bit, settings_of, tracing
from tfrecord.reader import tfrecord_loader

from dlio_benchmark.config.training import DatasetSettings
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.loader import Share

SIDE = 300
COLUMNS = "[{name:wide,size:20000},{name:skipped,dtype:float64,size:1000,read:false},{name:half,dtype:float16}]"


def samples_in(path, name):
    """The samples' bytes, as the format's own library decodes them."""
    if name == "npz":
        assert zipfile.ZipFile(path).testzip() is None and list(np.load(path)["y"]) == [0] * 4
    if name in ("npz", "npy"):
        return [
            sample.tobytes() for sample in np.moveaxis(np.load(path)["x"] if name == "npz" else np.load(path), 2, 0)
        ]
    if name == "tfrecord":
        records = list(tfrecord_loader(str(path), None, {"image": "byte", "size": "int"}))
        assert {int(record["size"][0]) for record in records} == {SIDE * SIDE}
        return [bytes(record["image"]) for record in records]
    if name == "parquet":
        return pq.read_table(path, page_checksum_verification=True)["data"].to_pylist()
    if name == "hdf5":
        with h5py.File(path) as file:
            return [sample.tobytes() for sample in file["records_0"]]
    if name == "csv":
        with path.open() as file:
            return [bytes(map(int, row)) for row in csv.reader(file)]
    with Image.open(path) as picture:
        pixels = picture.tobytes()
        assert picture.format == name.upper()
        return [pixels if name == "png" else path.read_bytes()]


@pytest.mark.parametrize("name", ["npz", "npy", "jpeg", "png", "tfrecord", "parquet", "hdf5", "csv"])
@pytest.mark.slow
def test_files_are_valid_irreducible_read_once_and_checked(runner, name):
    each = 1 if name in ("jpeg", "png") else 4
    settings = {"dataset.format": name, "dataset.num_samples_per_file": each, "dataset.parquet.row_group_size": 2}
    settings |= {"streaming.chunk_size": "64KiB", "dataset.num_subfolders_train": 3}
    done = runner.training(settings, generate=True, ranks=2)
    stored = files_in(runner.data)
    assert sorted(stored) == sorted(f"train/{index % 3}/img_{index:02d}_of_12.{name}" for index in range(12))
    samples = samples_in(victim := runner.data / f"train/2/img_05_of_12.{name}", name)
    assert list(map(len, samples)) == [SIDE * SIDE] * each
    joined = b"".join((runner.data / path).read_bytes() for path in stored)
    assert len(zstandard.compress(joined)) > (0.35 if name == "csv" else 0.97) * len(joined)
    (epoch,) = done.summary["training"]["train"]["epochs"]
    assert epoch["bytes"] == pytest.approx(len(joined), rel=0.25 if name == "hdf5" else 0.01)
    assert done.summary["training"]["verified"] == (name != "csv")

    content = victim.read_bytes()
    flip_bit(victim, len(content) // 3) if name != "csv" else victim.write_bytes(b"\0" + content[1:])
    runner.training(settings).error(1, victim.name, "damaged", "epoch 1")
    victim.write_bytes(content[:-3000])
    runner.training(settings).error(1, victim.name)


@pytest.mark.slow
def test_a_missing_file_or_dataset(runner):
    runner.training().error(2, "no such dataset")
    assert runner.training(generate=True).status == 0
    runner.training({"dataset.record_length_bytes": 100}).error(2, "record_length_bytes was 90000")
    assert runner.training({"dataset.num_files_train": 6}).summary["training"]["train"]["steps"] == 3
    (runner.data / "train/img_07_of_12.npz").unlink()
    runner.training().error(1, "img_07_of_12.npz", "No such file")


@pytest.mark.slow
def test_only_the_chosen_columns_are_read(runner, disk):
    settings = {"dataset.format": "parquet", "dataset.parquet.columns": COLUMNS, "dataset.num_samples_per_file": 10}
    settings |= {"dataset.parquet.row_group_size": 5, "dataset.compression": "zstd", "reader.sample_shuffle": "seed"}
    (epoch,) = runner.training(settings, generate=True).summary["training"]["train"]["epochs"]
    file = pq.ParquetFile(runner.data / "train/img_00_of_12.parquet")
    assert (file.num_row_groups, file.schema_arrow.field("wide").type) == (2, pa.list_(pa.float32(), 20000))
    assert epoch["bytes"] == pytest.approx(120 * 80_002, rel=0.02)
    assert runner.training(settings | {"reader.odirect": True}).summary["environment"]["storage"]["io_mode"] == "direct"


@pytest.mark.parametrize("name", ["npz", "jpeg", "hdf5", "parquet"])
@pytest.mark.slow
def test_another_tools_dataset_is_read_but_never_replaced_or_removed(runner, name):
    (runner.data / "train").mkdir(parents=True)
    noise = np.random.default_rng(0).integers(0, 255, (1, SIDE, SIDE), np.uint8)
    for path in (runner.data / f"train/img_{index:02d}_of_12.{name}" for index in range(12)):
        if name == "npz":
            np.savez(path, x=noise.T, y=[0])
        elif name == "hdf5":
            with h5py.File(path, "w") as file:
                file.create_dataset("records_0", data=noise, compression="gzip")
        elif name == "parquet":
            pq.write_table(pa.table({"data": [noise.ravel()], "label": ["x" * 500]}), path)
        else:
            path.write_bytes(noise.tobytes())
    done = runner.training({"dataset.format": name, "dataset.keep_files": False})
    assert ("unverified" in done.warnings) == (name != "npz") and "foreign_files" in done.warnings
    runner.training({"dataset.format": name}, generate=True).error(2, "not generated here")
    assert len(files_in(runner.data)) == 12
    os.truncate(path, 80_000)
    runner.training({"dataset.format": name}).error(1, path.name)


@pytest.mark.slow
def test_an_interrupted_generation_resumes_and_other_settings_start_afresh(runner):
    only = {"workflow.train": False, "streaming.threads": 1}
    killed = runner.training(only, generate=True, faults=[{"call": "pwrite", "after": 5, "signal": "SIGKILL"}])
    before = {name: (runner.data / name).read_bytes() for name in files_in(runner.data)}
    assert (killed.status, len(before)) == (-signal.SIGKILL, 5)
    runner.training().error(1, "did not finish")
    resumed = runner.training(only, generate=True, ranks=2)
    assert "generated 7 files" in resumed.out and not (resumed.results / "summary.json").exists()
    assert len(os.listdir(runner.data / "train")) == 12
    assert all((runner.data / name).read_bytes() == content for name, content in before.items())
    smaller = {"dataset.record_length_bytes": 10_000, "dataset.record_length_bytes_stdev": 3000}
    assert runner.training(smaller, generate=True).status == 0
    assert max(sizes := set(files_in(runner.data).values())) < 30_000 and len(sizes) > 6
    assert runner.training(smaller | {"dataset.keep_files": False}).status == 0 and not files_in(runner.data)


@pytest.mark.slow
def test_direct_generation_gives_the_same_kind_of_file(runner, disk):
    launcher, trace = tracing(runner, "openat")
    assert runner.training({"storage.storage_type": "direct_fs"}, generate=True, launcher=launcher).status == 0
    assert np.load(runner.data / "train/img_03_of_12.npz")["x"].shape == (SIDE, SIDE, 1)
    assert (
        sum("O_DIRECT" in line and ".draft" in line and "_of_12.npz.d" in line for line in trace().splitlines()) == 12
    )


@given(st.integers(1, 40), st.integers(1, 7), st.integers(1, 5), st.integers(1, 4), st.sampled_from([None, "a", "b"]))
def test_ranks_share_the_samples_without_overlap(files, each, ranks, batch, seed):
    split = Split.of("train", DatasetSettings(num_files_train=files, num_samples_per_file=each))
    count = split.samples // (batch * ranks) * batch
    shares = [Share(split, range(rank * count, (rank + 1) * count), seed, None) for rank in range(ranks)]
    taken = [[(index, sample) for index, samples in share.files() for sample in samples] for share in shares]
    assert {len(own) for own in taken} == {count} and len(set().union(*taken)) == count * ranks


@given(st.integers(1, 20), st.integers(1, 7))
def test_a_files_indexes_belong_to_the_rank_that_has_the_file(files, ranks):
    split = Split.of("train", DatasetSettings(format="indexed_binary", num_files_train=files))
    for rank in range(ranks):
        keys = sorted(map(split.stored_key, split.stored_numbers(slice(rank, None, ranks))))
        assert keys == sorted(split.key(index) + end for index in range(rank, files, ranks) for end in split.suffixes)


def test_formats_that_are_lacking_or_need_an_extra(monkeypatch):
    from dlio_benchmark.errors import InputError
    from dlio_benchmark.workloads.training.dataset.formats import load_format

    with pytest.raises(InputError, match=r"'hdf5_opt'.*one of npz"):
        settings_of("unet3d_b200", {"dataset.format": "hdf5_opt"})
    monkeypatch.setattr("dlio_benchmark.extras.find_spec", lambda module: None)
    with pytest.raises(InputError, match=r'pip install ".\[parquet\]"'):
        load_format(DatasetSettings(format="parquet"), writing=False)


@pytest.mark.slow
def test_a_version_1_dataset_still_opens(runner):
    settings = {
        "dataset.data_folder": SAMPLES / "dataset-v1",
        "dataset.num_files_train": 2,
        "dataset.record_length_bytes": 900,
    }
    for name in ("npy", "jpeg", "hdf5"):
        assert runner.training(settings | {"dataset.format": name}).summary["training"]["verified"]


@pytest.mark.slow
def test_files_put_in_the_place_of_ours_are_not_taken_for_ours(runner):
    assert runner.training(generate=True).status == 0
    noise = np.random.default_rng(0).integers(0, 255, (100, 100, 1), np.uint8)
    for path in (runner.data / "train").iterdir():
        np.savez_compressed(path, x=noise)
    runner.training({"dataset.record_length_bytes": 100}, generate=True).error(2, "not generated here")
    runner.training({"dataset.keep_files": False}).error(1, "not the one that was generated")
    next(runner.data.glob(".*.json")).unlink()
    assert "nominal_bandwidth" in runner.training().warnings
    runner.training({"dataset.num_samples_per_file": 100}).error(1, "does not hold 100 samples")
    flip_bit(path, 5000)
    runner.training().error(1, path.name, "damaged")
