"""Which encoding a run, or a stored checkpoint, has."""

from dlio_benchmark.config.schema import IncrementalSettings
from dlio_benchmark.workloads.checkpoint.encoding.base import Encoding
from dlio_benchmark.workloads.checkpoint.encoding.full import Full
from dlio_benchmark.workloads.checkpoint.encoding.incremental.encoding import Incremental
from dlio_benchmark.workloads.checkpoint.engines.encoding import RealTensors
from dlio_benchmark.workloads.checkpoint.footprint import footprint_of
from dlio_benchmark.workloads.checkpoint.manifests import Manifest

_BY_METHOD: dict[str, type[Encoding]] = {"full": Full, "basic": Incremental, "list": Incremental, "tree": Incremental}


def encoding_for(settings: IncrementalSettings, engine: str, is_asynchronous: bool = False) -> Encoding:
    kind = _BY_METHOD[settings.method] if engine == "stream" else RealTensors
    return kind(settings, footprint_of(settings, engine, is_asynchronous))


def encoding_of(manifest: Manifest | None) -> Encoding:
    """A checkpoint with no manifest is DLIO's, and so is full."""
    settings = manifest.link.settings if manifest and manifest.link else IncrementalSettings()
    return encoding_for(settings, manifest.plan.engine if manifest else "stream")
