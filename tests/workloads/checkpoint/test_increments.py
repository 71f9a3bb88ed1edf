"""States, methods and chains, in this process and on real files."""

import hashlib
import os
import shutil
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import flip_bit, overwrite

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import IncrementalSettings, Settings, StorageSettings
from dlio_benchmark.errors import CorruptError
from dlio_benchmark.io.payload import Recipe
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.io.streaming import Streamer, Tuning
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.workloads.checkpoint.encoding.incremental.chain import Increments, identity_of, restart
from dlio_benchmark.workloads.checkpoint.encoding.incremental.delta import HEADER_BYTES, Delta, encode, places
from dlio_benchmark.workloads.checkpoint.encoding.incremental.state import State
from dlio_benchmark.workloads.checkpoint.footprint import Versions, footprint_of

METHODS = ("basic", "list", "tree")
PATTERNS = ("scattered", "contiguous", "frozen_prefix", "moved", "all")


class PlainBytes:
    """A state that a test edits as it likes."""

    name, number = bytes(16), 0

    def __init__(self, content, chunk_bytes):
        self.content, self.size_bytes, self.chunk_bytes = content, len(content), chunk_bytes
        self.chunk_count = -(-len(content) // chunk_bytes)

    def fill(self, out, offset):
        out[:] = np.frombuffer(self.content, np.uint8, len(out), offset)


class Chain:
    def __init__(self, folder, state, method, buffer_bytes=4096, threads=1, storage_type="local_fs"):
        self.folder, self.state = folder / "chain", state
        shutil.rmtree(self.folder, ignore_errors=True)
        self.storage = open_storage(StorageSettings(storage_type), str(self.folder), Activity())
        self.storage.make_folder()
        self.streamer = Streamer(Tuning(buffer_bytes, threads, 2**30, spares=True), Activity())
        self._increments, self._threads = Increments(state, method, self.storage, self.streamer, False), threads

    def save(self, number):
        self.state.number = number
        self._increments.save(str(number), number, Stopwatch(self._threads))

    def restart(self, number, check=None):
        keys, target = list(map(str, range(number + 1))), identity_of(self.state, number, number)
        restart(self.storage, keys, target, self.streamer, check, Stopwatch(self._threads))

    def restored(self, number):
        pieces = {}
        self.restart(number, lambda piece, offset: pieces.update({offset: piece.tobytes()}))
        return b"".join(piece for _, piece in sorted(pieces.items()))


def chain_of(folder, versions, chunk_bytes, method, **options):
    chain = Chain(folder, PlainBytes(versions[0], chunk_bytes), method, **options)
    for number, chain.state.content in enumerate(versions):
        chain.save(number)
    return chain


def content_of(state):
    state.fill(out := np.empty(state.size_bytes, np.uint8), 0)
    return out


@st.composite
def edited_series(draw):
    """Few distinct chunks, so that every kind of duplicate is common."""
    count = draw(st.integers(1, 37))
    letters = st.sampled_from(draw(st.sampled_from(["AB", "ABCDEFGH", "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnop"])))
    series = [draw(st.text(letters, min_size=count, max_size=count))]
    for _ in range(draw(st.integers(0, 6))):
        at, donor = draw(st.integers(0, count - 1)), draw(st.sampled_from(series))
        edit = draw(st.text(letters, max_size=count) | st.integers(0, count).map(lambda start, old=donor: old[start:]))
        series.append((series[-1][:at] + edit + series[-1][at + len(edit) :])[:count])
    return series


@pytest.mark.parametrize("method", METHODS)
@given(
    series=edited_series(),
    chunk_bytes=st.sampled_from([32, 40, 1000, 4096, 10_000]),
    short_by=st.integers(0, 31),
    buffer_bytes=st.sampled_from([4096, 5001, 65536]),
    threads=st.integers(1, 3),
)
@example(["ABBA", "BAAB"], 32, 0, 4096, 1)  # a pair of shifted chunks in a full checkpoint must not refer to itself
@example(["ABCDEFGH", "ABCDWXYZ", "WXYZWXYZ", "PQPQWXAB", "QPQWXABP", "ABCDEFGH"], 32, 0, 4096, 1)
def test_every_version_is_restored_byte_for_byte(
    tmp_path, method, series, chunk_bytes, short_by, buffer_bytes, threads
):
    chunks = {letter: hashlib.shake_128(letter.encode()).digest(chunk_bytes) for letter in set("".join(series))}
    versions = [b"".join(map(chunks.get, letters))[: len(letters) * chunk_bytes - short_by] for letters in series]
    chain = chain_of(tmp_path, versions, chunk_bytes, method, buffer_bytes=buffer_bytes, threads=threads)
    assert [chain.restored(number) for number in range(len(versions))] == versions
    chain.streamer.close()


@pytest.mark.parametrize("chunk_bytes", [40, 4096, 200_000])
def test_a_chain_under_o_direct_with_far_and_near_edits(disk, chunk_bytes):
    generator = np.random.default_rng(1)
    versions = [generator.bytes(3_000_001)]
    for _ in range(3):
        content = bytearray(versions[-1])
        for at in [*generator.integers(len(content), size=5), -1]:
            content[at] ^= 1
        content[400_000:800_000] = content[2_000_000:2_400_000]
        versions.append(bytes(content))
    chain = chain_of(disk, versions, chunk_bytes, "tree", buffer_bytes=2**20, storage_type="direct_fs")
    assert [chain.restored(number) for number in range(4)] == versions


@given(
    st.sampled_from(PATTERNS),
    st.sampled_from([0, 0.01, 0.25, 0.9, 1]),
    st.sampled_from([32, 1000, 4096, 8192]),
    st.integers(100, 300),
    st.sampled_from([0, 13]),
    st.data(),
)
def test_the_state_changes_by_its_pattern_and_any_piece_can_be_made(pattern, fraction, chunk_bytes, count, tail, data):
    state = State(
        Recipe("seed"), 0, count * chunk_bytes + tail, IncrementalSettings("list", chunk_bytes, pattern, fraction)
    )
    state.evolve_to(2)
    after = content_of(state)
    state.evolve_to(1)
    before = content_of(state)
    changed = np.unique(np.flatnonzero(before != after) // chunk_bytes)
    total = count if pattern == "moved" else state.chunk_count
    wanted = total if pattern == "all" else fraction and max(round(fraction * total), 1 + (pattern == "moved"))
    assert len(changed) == wanted
    if wanted and pattern != "scattered":
        assert changed[-1] - changed[0] == wanted - 1 and (pattern != "frozen_prefix" or changed[-1] == total - 1)
    old, new = (
        {each[at : at + chunk_bytes].tobytes() for at in range(0, len(each), chunk_bytes)} for each in (before, after)
    )
    assert len(new) == state.chunk_count and len(new - old) == (0 if pattern == "moved" else wanted)

    start = data.draw(st.integers(0, len(before) - 1))
    state.fill(piece := np.empty(data.draw(st.integers(1, len(before) - start)), np.uint8), start)
    assert np.array_equal(piece, before[start : start + len(piece)])
    blocks = len(before) // 4096 * 4096
    assert state.first_sampled_difference(before[:blocks], 0) is None
    if wanted and (changed[0] + 1) * chunk_bytes <= blocks:
        assert state.first_sampled_difference(after[:blocks], 0) // chunk_bytes == changed[0]


def test_the_states_bytes_are_pinned():
    digest = hashlib.sha256()
    for pattern in PATTERNS:
        state = State(Recipe("seed"), 3, 100_001, IncrementalSettings("tree", 1000, pattern, 0.3))
        state.evolve_to(4)
        digest.update(content_of(state))
    assert digest.hexdigest() == "4c5f75fc2f05bd0c7f6a46206811a2d1eacc2b574725eecd6e50891305005793"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("pattern", "fraction"), [("scattered", 0.1), ("scattered", 0.6), ("all", 1), ("moved", 1)])
@pytest.mark.slow
def test_memory_and_space_stay_within_what_is_stated(tmp_path, method, pattern, fraction):
    settings, size_bytes = IncrementalSettings(method, 32, pattern, fraction), 32 * 30_000
    tracemalloc.start()
    chain = Chain(tmp_path, State(Recipe("seed"), 0, size_bytes, settings), method, 16384)
    for number in range(4):
        chain.state.evolve_to(number)
        chain.save(number)
    chain.restart(3, chain.state.first_difference)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes <= footprint_of(settings).memory_bytes(4, size_bytes)
    space_bytes = Versions(Settings(incremental=settings), 4).space_bytes(size_bytes)
    assert sum(path.stat().st_size for path in chain.folder.iterdir()) <= space_bytes


def letter_chain(folder, method="tree"):
    series = ["ABCDEFGHA", "ABCDWXYZA", "WXYZWXYZQ"]
    return chain_of(folder, [b"".join(letter.encode() * 32 for letter in each) for each in series], 32, method)


def test_every_flipped_bit_of_the_metadata_and_every_cut_names_the_file(tmp_path):
    chain = letter_chain(tmp_path)
    for name, stored_chunks in (("0", 8), ("1", 4), ("2", 1)):
        sound = (path := chain.folder / name).read_bytes()
        for at in range(32 * stored_chunks, len(sound)):
            for damage in (flip_bit, os.truncate):
                damage(path, at)
                with pytest.raises(CorruptError, match="damaged") as caught:
                    chain.restored(2)
                assert caught.value.file == str(path)
                path.write_bytes(sound)


def test_a_lost_swapped_or_wrong_link_is_named(tmp_path):
    chain = letter_chain(tmp_path)
    overwrite(chain.folder / "1", 40, b"?")
    wanted = np.frombuffer(chain.state.content, np.uint8)
    with pytest.raises(CorruptError, match=r"chain/1: wrong data at offset 40 "):
        chain.restart(2, lambda piece, offset: int(np.argmax(piece != wanted)))
    shutil.copy(chain.folder / "0", chain.folder / "1")
    with pytest.raises(CorruptError, match=r"chain/1: .*another run, rank or version"):
        chain.restored(2)
    (chain.folder / "0").unlink()
    with pytest.raises(CorruptError, match=r"chain/0: .*missing"):
        chain.restored(2)


@pytest.mark.parametrize(
    ("version", "first", "shifted", "sources", "reason"),
    [
        (2, [], [0, 2], [(2, 1), (2, 0)], "circle"),
        (2, [], [0], [(3, 0)], "not in the chain"),
        (2, [], [3], [(1, 8)], "outside"),
        (2, [], [2**31], [(1, 0)], "outside"),
        (2, [], [15, 15], [(0, 0), (0, 0)], "outside"),
        (2, [0], [], [], "length"),
        (0, [], [], [], "whole state"),
    ],
)
def test_entries_that_pass_the_checksum_and_make_no_sense(tmp_path, version, first, shifted, sources, reason):
    chain = letter_chain(tmp_path)
    delta = Delta(9, *(np.array(each, np.int64) for each in (first, shifted, [places(*source) for source in sources])))
    (chain.folder / str(version)).write_bytes(encode(delta, identity_of(chain.state, version, version)))
    with pytest.raises(CorruptError, match=rf"chain/{version}: .*{reason}"):
        chain.restored(version)


def test_a_header_that_claims_billions_of_entries_is_not_believed(tmp_path):
    chain = letter_chain(tmp_path)
    header = (chain.folder / "2").read_bytes()[-HEADER_BYTES:-16] + struct.pack("<III", 2**32 - 1, 0, 0)
    overwrite(chain.folder / "2", 2**35, header + bytes(4))
    with pytest.raises(CorruptError, match="more entries"):
        chain.restored(2)
    (chain.folder / "2").unlink()


def test_the_file_is_as_the_docs_say(tmp_path):
    content = (letter_chain(tmp_path).folder / "2").read_bytes()
    entries = struct.pack("<5I", 23, 1, 1, 3, 4)  # chunks 8 on; one entry from version 1; 0 to 3 are its 4 to 7
    header = b"DLIODLTA" + struct.pack("<I16sQ6I", 1, bytes(16), 9 * 32, 32, 2, 2, 1, 1, 1)
    assert content == b"Q" * 32 + entries + header + struct.pack("<I", zlib.crc32(entries + header))


@pytest.mark.parametrize("recipe", [Recipe("s"), Recipe("s", 1.0, 2.0)], ids=["unique", "repeating"])
@pytest.mark.parametrize("pattern", ["scattered", "moved"])
def test_the_sampled_check_of_a_state_finds_each_zeroed_sector(recipe, pattern):
    state = State(recipe, 0, 6 * 8192, IncrementalSettings("list", 8192, pattern, 0.5))
    state.evolve_to(2)
    whole = content_of(state)[4096:]
    whole[100] ^= 1  # only a look at every byte would see this
    assert state.first_sampled_difference(whole, 4096) is None
    whole[100] ^= 1
    for start in range(0, len(whole), 512):
        found = whole.copy()
        found[start : start + 512] = 0
        assert state.first_sampled_difference(found, 4096) == state.first_difference(found, 4096)
