"""The files that a checkpoint's manifest shows to be ours."""

from collections.abc import Iterable
from functools import partial

from dlio_benchmark.checkpoint import manifest
from dlio_benchmark.checkpoint.manifest import Manifest
from dlio_benchmark.incremental.content import DeltaContent
from dlio_benchmark.ownership.content import KnownBytes
from dlio_benchmark.ownership.proof import Content, Coverage, CoveredFile


def coverage_of(folder: str, stamp: Manifest, ranks: Iterable[int] | None = None) -> Coverage:
    """`folder` holds the checkpoint. By default it covers every rank whose files belong there."""
    cut_off, files = not stamp.complete, []

    def key_of(name: str) -> str:
        return f"{folder}/{name}".lstrip("/")

    def payload_content(name: str, size_bytes: int) -> Content:
        return KnownBytes(stamp.payload_of(name).fill, size_bytes, cut_off)

    def delta_content(rank: int) -> Content:
        assert stamp.link
        return DeltaContent(stamp.state_of(rank), len(stamp.link.earlier), stamp.link.number, cut_off)

    for rank in ranks or stamp.local_ranks or range(stamp.plan.ranks):
        if stamp.link:
            files += [CoveredFile(key_of(name), 0, partial(delta_content, rank)) for name in stamp.file_names([rank])]
        else:
            files += [
                CoveredFile(key_of(name), size_bytes, partial(payload_content, name, size_bytes))
                for name, size_bytes in stamp.plan.files_of(rank)
            ]
    return Coverage(key_of(manifest.FILE_NAME), stamp.complete, len(files), files.__getitem__, lambda: [folder])
