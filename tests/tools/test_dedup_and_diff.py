import json
import os
import struct
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dlio_benchmark.workloads.checkpoint.encoding.incremental.delta import History, digests_of

# A letter for each chunk. Then: basic's chunks, list's and tree's chunks, and for list and for tree the first
# entries, shifted entries and metadata bytes.
VECTOR = [
    ("ABCDEFGH", 8, 8, (8, 0, 32), (1, 0, 4)),
    ("ABCDWXYZ", 4, 4, (4, 0, 16), (1, 0, 4)),
    ("WXYZWXYZ", 4, 0, (0, 4, 40), (0, 1, 16)),
    ("WXYZWXYZ", 0, 0, (0, 0, 0), (0, 0, 0)),
    ("PQPQWXAB", 6, 2, (2, 4, 56), (1, 2, 36)),
    ("QPQWXABP", 8, 0, (0, 8, 88), (0, 8, 88)),
    ("ABCDEFGH", 8, 0, (0, 8, 72), (0, 1, 16)),
]


def deltas_of(series):
    """For each version, what basic, list and tree store."""
    histories = [History(method) for method in ("basic", "list", "tree")]
    return [[history.add(digests_of(letters.encode(), 1)) for history in histories] for letters in series]


def test_the_test_vector(dlio, tmp_path):
    for number, deltas in enumerate(deltas_of(row[0] for row in VECTOR)):
        letters, basic, stored, *entries = VECTOR[number]
        assert [len(delta.stored_chunks) for delta in deltas] == [basic, stored, stored]
        assert [(len(delta.first), len(delta.shifted), len(delta.entries()[0])) for delta in deltas[1:]] == entries
        (tmp_path / str(number)).write_text("".join(letter * 64 for letter in letters))
    told = dlio("dedup", *range(len(VECTOR)), "--chunk-size", 64, "--json").json
    assert [(entry["stored_chunks"], entry["metadata_bytes"]) for entry in told["tree"]] == [
        (row[2], row[4][2]) for row in VECTOR
    ]
    assert all(0 < entry["stored_bytes"] < 100 for entry in told["zstd"]) and "ratio" in dlio("dedup", 0, 1).out


@given(st.lists(st.text("ABCDEFGHIJKL", max_size=13), min_size=1, max_size=6))
def test_any_series_against_plain_sets(series):
    seen, previous = set(), ""
    for letters, (basic, listed, tree) in zip(series, deltas_of(series), strict=True):
        changed = [at for at, letter in enumerate(letters) if previous[at : at + 1] != letter]
        first = [at for at, letter in enumerate(letters) if letter not in seen and letters.index(letter) == at]
        assert [list(delta.stored_chunks) for delta in (basic, listed, tree)] == [changed, first, first]
        assert len(listed.shifted) == len(changed) - len(first)
        for flat, compacted in ((listed.first, tree.first), (listed.shifted, tree.shifted)):
            assert bool(len(flat)) <= len(compacted) <= len(flat)
        seen, previous = seen | set(letters), letters


def test_odd_counts_short_tails_and_refusals(dlio, tmp_path):
    for name, text in (("a", "aabbccdde"), ("b", "aabbccddf"), ("empty", "")):
        (tmp_path / name).write_text(text)
    told = dlio("dedup", "a", "b", "empty", "--chunk-size", 2, "--json").json
    assert [(entry["stored_bytes"], entry["metadata_bytes"]) for entry in told["tree"]] == [(9, 4), (1, 4), (0, 0)]
    dlio("dedup", "a", "absent").error(2, "absent")
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2**40)
    dlio("dedup", "huge", "--chunk-size", 8).error(2, "Raise --chunk-size")
    dlio("diff", "huge", "huge", "--chunk-size", 8).error(2, "Raise --chunk-size")
    (tmp_path / "huge").unlink()


@given(st.sampled_from(["float16", "float32", "float64"]), st.sampled_from([0, 1e-30, 0.1, 0.125, 3, 1e30]), st.data())
def test_diff_agrees_with_numpy(dlio, tmp_path, dtype, tolerance, data):
    first = data.draw(arrays(dtype, st.integers(0, 40)))
    nudges = data.draw(
        arrays("float64", len(first), elements=st.sampled_from([0, 0, 0.4, -0.99, 1, 1.01, -3, np.inf, np.nan]))
    )
    with np.errstate(all="ignore"):
        second = (first + nudges * (tolerance or 1)).astype(dtype)
        wanted = ~np.isclose(first.astype(float), second.astype(float), rtol=0, atol=tolerance, equal_nan=True)
    first.tofile(tmp_path / "a")
    second.tofile(tmp_path / "b")
    done = dlio("diff", "a", "b", "--dtype", dtype, "--tolerance", tolerance, "--chunk-size", 16, "--json")
    assert (done.json["differing_elements"], done.status) == (wanted.sum(), wanted.any())
    assert [row["first_element"] for row in done.json["differences"]] == list(np.flatnonzero(wanted)[:1])


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        (0.26, 0.34, 0),
        (0.249, 0.251, 0),
        (0.26, 0.37, 1),
        (-0.0, 0.0, 0),
        (np.nan, -np.nan, 0),
        (np.inf, np.inf, 0),
        (np.inf, -np.inf, 1),
        (1e308, 1.7e308, 1),
    ],
)
def test_edges(dlio, tmp_path, first, second, count):
    np.save(tmp_path / "a.npy", [first])
    np.save(tmp_path / "b.npy", [second])
    assert dlio("diff", "a.npy", "b.npy", "--tolerance", 0.1, "--json").json["differing_elements"] == count


def save_bf16(path, values):
    data = (np.float32(values).view(np.uint32) >> 16).astype("<u2").tobytes()
    header = json.dumps({"w": {"dtype": "BF16", "shape": [len(values)], "data_offsets": [0, len(data)]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def test_folders_name_the_first_version_that_diverges_and_its_tensors(dlio, tmp_path):
    for run in ("a", "b"):
        (tmp_path / run).mkdir()
        for step in (1, 2, 10):
            tensors = {"bias": np.arange(5), "weight": np.zeros((3, 4), np.float32)}
            tensors["weight"][1, 2] = 0.5 * (run == "b" and step > 1)
            safetensors.numpy.save_file(
                tensors | ({"extra": np.ones(2)} if (run, step) == ("b", 10) else {}),
                tmp_path / f"{run}/step{step}.safetensors",
            )
        save_bf16(tmp_path / f"{run}/step11.safetensors", [1.0, 2.0 if run == "a" else 6.0])
    (tmp_path / "a/step12").touch()
    told = dlio("diff", "a", "b", "--tolerance", 0.01, "--json").json
    assert (told["first_diverging"], told["largest_error"], told["differences"][0]["first_element"]) == (
        "step2.safetensors",
        4,
        6,
    )
    assert [(row["tensor"], row["mismatch"]) for row in told["differences"]] == [
        ("weight", None), ("weight", None), ("extra", "absent against float64 [2]"), ("w", None),
        ("", "only in a"),
    ]  # fmt: skip
    assert "first in step2.safetensors" in dlio("diff", "a", "b").out and dlio("diff", "a", "a").status == 0
    dlio("diff", "a", "a/step12").error(2, "step12")


def test_files_stream_and_kept_trees_spare_the_reading(dlio, tmp_path):
    data = np.zeros(2**23, np.float32)
    data.tofile(tmp_path / "a")
    data[5_000_000] = 1
    data.tofile(tmp_path / "b")
    arguments = ["diff", "a", "b", "--dtype", "fp32", "--tolerance", "1e-3", "--trees", "trees", "--json"]
    assert dlio(*arguments).json["bytes_read"] == 2 * (2**25 + 2**18)
    assert dlio(*arguments).json["bytes_read"] == 2 * 2**18
    next((tmp_path / "trees").iterdir()).write_text("damaged")
    with open(tmp_path / "b", "ab") as file:
        file.write(bytes(8))
    tracemalloc.start()
    told = dlio(*arguments).json
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (told["differing_elements"], told["differences"][0]["first_offset"]) == (
        3,
        20_000_000,
    ) and peak_bytes < 2**23


def test_bytes_that_no_tensor_covers_are_compared_and_a_short_file_is_refused(dlio, tmp_path):
    for name, last in (("a.npy", 1), ("b.npy", 2)):
        with open(tmp_path / name, "wb") as file:
            np.save(file, np.zeros(3))
            np.save(file, np.uint8([last]))
    (row,) = dlio("diff", "a.npy", "b.npy", "--json").json["differences"]
    assert (row["differing_elements"], row["as_bytes"], row["largest_error"]) == (1, True, 0)
    os.truncate(tmp_path / "a.npy", 140)
    dlio("diff", "a.npy", "b.npy").error(2, "a.npy", "shorter than its header says")


@pytest.mark.parametrize(
    ("first", "second", "count", "error"),
    [
        (np.array([1, 2], ">f4"), np.array([1, 2], "<f4"), 0, 0),
        (np.array([1], ">i2"), np.array([256], "<i2"), 1, 255),  # the same bytes
        (np.int64([2**60]), np.int64([2**60 + 1]), 1, 1),
        (np.int8([-128]), np.int8([127]), 1, 255),
        (np.array([True]), np.array([False]), 1, 1),
        (np.array([1.7e308]), np.array([-1.7e308]), 1, np.finfo(float).max),
    ],
)
def test_byte_orders_and_exact_errors(dlio, tmp_path, first, second, count, error):
    np.save(tmp_path / "a.npy", first)
    np.save(tmp_path / "b.npy", second)
    told = dlio("diff", "a.npy", "b.npy", "--json").json
    assert (told["differing_elements"], told["largest_error"]) == (count, error)
    assert not any(row["non_finite"] for row in told["differences"])


def test_links_and_side_files_in_folders(dlio, tmp_path):
    for run, latest in (("a", "step10"), ("b", "step2")):
        for step in ("step2", "step10"):
            (tmp_path / run / step).mkdir(parents=True)
            np.float32([1, 2 + (run == "b")]).tofile(tmp_path / run / step / "w.bin")
        (tmp_path / run / "latest").symlink_to(latest)
        (tmp_path / run / "up").symlink_to("..")
        (tmp_path / run / "step10/notes").write_text("seven b")
        (tmp_path / run / "step10/x").write_text(f"{run}   ")
        np.save(tmp_path / run / "rng.npy", np.array([{}], object))
    told = dlio("diff", "a", "b", "--dtype", "fp32", "--tolerance", 0.5, "--json").json
    assert [row["file"] for row in told["differences"]] == ["step2/w.bin", "step10/w.bin", "step10/x"]
    dlio("diff", "a", "b", "--trees", "a").error(2, "--trees")
    (tmp_path / "a/rng.npy").unlink()
    (tmp_path / "a/rng.npy").symlink_to("gone")
    dlio("diff", "a", "b").error(2, "rng.npy")


def test_dedup_is_not_misled_when_headers_move_the_data(dlio, tmp_path):
    for step in ("9", "1" * 20):
        safetensors.numpy.save_file({"w": np.arange(99)}, tmp_path / f"{len(step)}.safetensors", {"step": step})
    assert dlio("dedup", "1.safetensors", "20.safetensors", "--json").json["basic"][1]["stored_bytes"] == 0


def safetensors_with(fields):
    header = f'{{"w":{{"dtype":"F32","data_offsets":[0,4],{fields}}}}}'.encode()
    return struct.pack("<Q", len(header)) + header


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.safetensors", b"\xff" * 20),
        ("x.safetensors", struct.pack("<Q", 2) + b"[]"),
        ("x.safetensors", safetensors_with('"shape":[9]')),
        ("x.npy", b"\x93NUMPY\x01\x00\x05\x00{'a( "),
        ("x.npy", b""),
        ("x.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"),
        ("x.safetensors", safetensors_with('"shape":[1e999]')),
        ("x.safetensors", safetensors_with(f'"shape":{[10**18] * 300_000}')),
        ("x.safetensors", safetensors_with('"shape":[1]},"v":{"dtype":"F32","data_offsets":[0,4],"shape":[1]')),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_damaged_header_is_named(dlio, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    os.truncate(tmp_path / name, len(content) and 2**33)
    tracemalloc.start()
    dlio("diff", name, name).error(2, name, "header is damaged")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**26
