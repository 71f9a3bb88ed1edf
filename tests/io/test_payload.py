import hashlib
import itertools
import lzma

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from dlio_benchmark.io.payload import Payload, Recipe

MIB = 2**20
BLOCK = 4096
RECIPES = st.sampled_from([Recipe("s"), Recipe("s", 2.0), Recipe("s", 1.0, 2.5), Recipe("s", 3.0, 2.0)])
SPLIT_WORD = Recipe("s", BLOCK / 1027)  # its zeros begin within the third sector's first word


def stream(size, offset=0, name="file", recipe=None):
    out = np.empty(size, np.uint8)
    Payload(recipe or Recipe("seed"), name).fill(out, offset)
    return out


def zstd_long(data):
    parameters = zstandard.ZstdCompressionParameters.from_level(3, window_log=27, enable_ldm=True)
    return len(zstandard.ZstdCompressor(compression_params=parameters).compress(data))


def test_version_1_bytes_never_change():
    parts = [stream(100_001, 16 * MIB - 50_003), stream(70_000, 5, recipe=Recipe("seed", 2.5, 1.5))]
    digest = hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()
    assert digest == "12852c0e0a8a4a319f516291ecba82d412508ae8c4ffd821888e37b78d46db63"


def test_no_block_repeats_within_or_between_files_and_runs():
    streams = [stream(40 * MIB, 0, name, Recipe(seed)) for seed in "ab" for name in ("step1/f", "step2/f")]
    first_words = np.concatenate([data.view("<u8")[:: BLOCK // 8] for data in streams])
    assert len(np.unique(first_words)) == 160 * MIB // BLOCK


def test_compressors_gain_nothing_on_joined_files():
    joined = b"".join(stream(34 * MIB, name=name).tobytes() for name in "ab")
    assert zstd_long(joined) > 0.995 * len(joined)
    joined = b"".join(stream(MIB, name=name).tobytes() for name in "ab")
    assert len(lzma.compress(joined)) > 0.995 * len(joined)


def test_a_delta_filter_does_not_help():
    data = stream(MIB).tobytes()
    filters = [{"id": lzma.FILTER_DELTA, "dist": 8}, {"id": lzma.FILTER_LZMA2}]
    assert len(lzma.compress(data, filters=filters)) > 0.995 * len(data)
    assert zstd_long(np.diff(stream(8 * MIB).view("<u8")).tobytes()) > 0.995 * 8 * MIB


@pytest.mark.parametrize("distance", [BLOCK, 16 * BLOCK, MIB, 4 * MIB - BLOCK, 16 * MIB])
def test_the_xor_of_two_blocks_does_not_compress(distance):
    mixed = (stream(MIB) ^ stream(MIB, distance)).tobytes()
    assert min(len(lzma.compress(mixed)), zstd_long(mixed)) > 0.95 * len(mixed)
    assert zstd_long(mixed[:BLOCK]) > 0.98 * BLOCK


@given(RECIPES, st.sampled_from([0, 16 * MIB - 70_000, 2**42]), st.lists(st.integers(0, 300_000), max_size=5))
def test_any_offset_can_be_regenerated(recipe, base, cuts):
    whole = stream(300_000, base, recipe=recipe)
    for start, end in itertools.pairwise(sorted(cuts)):
        assert np.array_equal(stream(end - start, base + start, recipe=recipe), whole[start:end])


@pytest.mark.parametrize("ratio", [1.2, 2, 4, 10])
def test_chosen_ratios(ratio):
    data = stream(MIB // 2, recipe=Recipe("s", compress_ratio=ratio)).tobytes()
    assert len(data) / zstd_long(data) == pytest.approx(ratio, rel=0.05)
    assert len(data) / len(lzma.compress(data)) == pytest.approx(ratio, rel=0.05)
    blocks = stream(2 * MIB, recipe=Recipe("s", dedup_ratio=ratio)).reshape(-1, BLOCK)
    assert len(blocks) / len({block.tobytes() for block in blocks}) == pytest.approx(ratio, rel=0.05)


@given(RECIPES, st.integers(1, 200_000), st.sampled_from([0, 123, 16 * MIB - 8 * BLOCK]), st.data())
def test_a_full_check_finds_any_flipped_bit(recipe, size, offset, data):
    found, payload = stream(size, offset, recipe=recipe), Payload(recipe, "file")
    assert payload.first_difference(found, offset) is payload.first_sampled_difference(found, offset) is None
    position = data.draw(st.integers(0, size - 1))
    found[position] ^= 1 << data.draw(st.integers(0, 7))
    assert payload.first_difference(found, offset) == offset + position


@given(RECIPES, st.integers(0, 40), st.sampled_from(["zeroed", "stale", "misplaced"]))
def test_a_sampled_check_finds_any_wrong_block(recipe, block, damage):
    offset = 128 * MIB - 20 * BLOCK
    found = stream(40 * BLOCK + 100, offset, recipe=recipe)
    target = found[block * BLOCK :][:BLOCK]
    other = {"stale": (offset + block * BLOCK, "old"), "misplaced": (offset + (block + 16) * BLOCK, "file")}
    target[:] = stream(len(target), *other[damage], recipe) if damage in other else 0
    assert (Payload(recipe, "file").first_sampled_difference(found, offset) - offset) // BLOCK == block


@pytest.mark.parametrize("recipe", [Recipe("s"), Recipe("s", 3.0), Recipe("s", 1.0, 2.5), SPLIT_WORD])
def test_a_sampled_check_finds_each_zeroed_sector(recipe):
    offset, payload = 128 * MIB - 2 * BLOCK, Payload(recipe, "file")
    whole = stream(4 * BLOCK + 700, offset, recipe=recipe)
    for start in range(0, len(whole), 512):
        found = whole.copy()
        found[start : start + 512] = 0
        assert payload.first_sampled_difference(found, offset) == payload.first_difference(found, offset)


def test_a_sampled_check_finds_sectors_that_changed_places():
    sectors = stream(MIB).reshape(-1, 512)
    sectors[[3, 1027]] = sectors[[1027, 3]]
    assert Payload(Recipe("seed"), "file").first_sampled_difference(sectors.reshape(-1), 0) // 512 == 3


@pytest.mark.parametrize("ratio", [1.0, 2.0, 3.0, 10.0])
@pytest.mark.parametrize(("offset", "size"), [(0, BLOCK), (5 * BLOCK, 17 * MIB), (2**40 - MIB, 2 * MIB)])
def test_right_data_passes_without_a_look_at_every_byte(ratio, offset, size):
    found = stream(size, offset, recipe=Recipe("s", ratio))
    found[100] ^= 1
    assert Payload(Recipe("s", ratio), "file").first_sampled_difference(found, offset) is None


def test_blocks_with_factors_are_checked_across_spans():
    offset, factors = 127 * MIB, 2 * np.arange(18 * MIB // BLOCK, dtype=np.uint64) + np.uint64(1)
    found, payload = stream(18 * MIB, offset), Payload(Recipe("seed"), "file")
    found.view("<u8").reshape(len(factors), -1)[:] *= factors[:, None]
    assert payload.checksum_matches(found, offset, factors)
    found[-512:] = 0
    assert not payload.checksum_matches(found, offset, factors)
