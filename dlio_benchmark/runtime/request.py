"""One run, as rank 0 understood the command line."""

from dataclasses import dataclass, field

from dlio_benchmark.config.schema import BandwidthSettings, MetadataSettings, Settings, Workflow
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.summary import Pair, Sweep


@dataclass(frozen=True)
class Request:
    settings: Settings
    command: str
    result_folder: str
    notices: list[Notice] = field(default_factory=list)
    config_files: dict[str, str] = field(default_factory=dict)
    probes: list[BandwidthSettings | MetadataSettings] = field(default_factory=list)
    sweep: Sweep | None = None
    pair: Pair | None = None
    is_quiet: bool = False  # then what it would print goes only to its log
    folder_is_default: bool = False  # then a name that is taken gets a number

    @property
    def workflow(self) -> Workflow:
        """Probes take the place of DLIO's workflow, in which training is on by default."""
        return Workflow(train=False) if self.probes else self.settings.workflow
