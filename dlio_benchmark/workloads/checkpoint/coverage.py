"""The files that a checkpoint's manifest shows to be ours."""

from collections.abc import Iterable

from dlio_benchmark.runtime.ownership.proof import Coverage
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.encoding.base import key_in
from dlio_benchmark.workloads.checkpoint.encoding.choice import encoding_of
from dlio_benchmark.workloads.checkpoint.manifests import Manifest


def coverage_of(folder: str, manifest: Manifest, ranks: Iterable[int] | None = None) -> Coverage:
    """`folder` holds the checkpoint. By default it covers every rank whose files belong there."""
    encoding = encoding_of(manifest)
    files = [file for rank in ranks or manifest.ranks_here for file in encoding.covered_files(folder, manifest, rank)]
    manifest_key = key_in(folder, manifests.FILE_NAME)
    return Coverage(manifest_key, manifest.complete, len(files), files.__getitem__, lambda: [folder])
