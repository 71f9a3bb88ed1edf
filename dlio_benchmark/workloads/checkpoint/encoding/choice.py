"""Which encoding a run, or a stored checkpoint, has."""

from dlio_benchmark.config.strategy import IncrementalSettings
from dlio_benchmark.workloads.checkpoint.encoding.base import Encoding
from dlio_benchmark.workloads.checkpoint.encoding.full import Full
from dlio_benchmark.workloads.checkpoint.encoding.incremental.encoding import Incremental
from dlio_benchmark.workloads.checkpoint.manifests import Manifest

_BY_METHOD: dict[str, type[Encoding]] = {"full": Full, "basic": Incremental, "list": Incremental, "tree": Incremental}


def encoding_for(settings: IncrementalSettings) -> Encoding:
    return _BY_METHOD[settings.method](settings)


def encoding_of(manifest: Manifest | None) -> Encoding:
    """A checkpoint with no manifest is DLIO's, and so is full."""
    return encoding_for(manifest.link.settings if manifest and manifest.link else IncrementalSettings())
