"""The files that a checkpoint's manifest shows to be ours."""

from collections.abc import Iterable
from functools import partial

from dlio_benchmark.runtime.ownership.content import KnownBytes
from dlio_benchmark.runtime.ownership.proof import Content, Coverage, CoveredFile
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.encoding.incremental.content import DeltaContent
from dlio_benchmark.workloads.checkpoint.manifests import Manifest


def coverage_of(folder: str, manifest: Manifest, ranks: Iterable[int] | None = None) -> Coverage:
    """`folder` holds the checkpoint. By default it covers every rank whose files belong there."""
    cut_off, files = not manifest.complete, []

    def key_of(name: str) -> str:
        return f"{folder}/{name}".lstrip("/")

    def payload_content(name: str, size_bytes: int) -> Content:
        return KnownBytes(manifest.payload_of(name).fill, size_bytes, cut_off)

    def delta_content(rank: int) -> Content:
        assert manifest.link
        return DeltaContent(manifest.state_of(rank), len(manifest.link.earlier), manifest.link.number, cut_off)

    for rank in ranks or manifest.local_ranks or range(manifest.plan.ranks):
        if manifest.link:
            files += [
                CoveredFile(key_of(name), 0, partial(delta_content, rank)) for name in manifest.file_names([rank])
            ]
        else:
            files += [
                CoveredFile(key_of(name), size_bytes, partial(payload_content, name, size_bytes))
                for name, size_bytes in manifest.plan.files_of(rank)
            ]
    return Coverage(key_of(manifests.FILE_NAME), manifest.complete, len(files), files.__getitem__, lambda: [folder])
