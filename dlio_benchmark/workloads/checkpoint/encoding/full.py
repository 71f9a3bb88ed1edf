"""Full checkpoints: every rank writes the model's files, with DLIO's names and sizes."""

from collections.abc import Iterable
from functools import partial

from dlio_benchmark.io.streaming import checker
from dlio_benchmark.measure.statscounter import Stopwatch, TimedStep
from dlio_benchmark.ownership.proof import Content, KnownBytes, ListedFile
from dlio_benchmark.workloads.checkpoint.encoding import Encoding, RankWriter, Tier
from dlio_benchmark.workloads.checkpoint.manifests import Manifest, key_in
from dlio_benchmark.workloads.checkpoint.plan import File, Plan


class Full(Encoding):
    needs_manifest = False

    @property
    def name(self) -> str:
        return ""

    def file_names(self, plan: Plan, ranks: Iterable[int]) -> set[str]:
        return plan.file_names(ranks)

    def writer(self, tier: Tier, rank: int, durable: bool) -> RankWriter:
        def step_for(manifest: Manifest) -> TimedStep:
            files = [(file, manifest.payload_of(file.name)) for file in manifest.plan.files_of(rank)]

            def write(watch: Stopwatch) -> None:
                for file, payload in files:
                    key = key_in(manifest.name, file.name)
                    tier.streamer.write(tier.storage, key, file.size_bytes, payload.fill, durable, watch)

            return write

        return step_for

    def file_sizes(self, plan: Plan, rank: int, written_bytes: int) -> dict[str, int]:
        return dict(plan.files_of(rank))

    def reading_steps(self, tier: Tier, folder: str, manifest: Manifest, rank: int, verify: str) -> list[TimedStep]:
        steps: list[TimedStep] = []
        for name, size_bytes in manifest.plan.files_of(rank):
            check = checker(manifest.payload_of(name), verify)
            steps.append(partial(tier.streamer.read, tier.storage, key_in(folder, name), size_bytes, check))
        return steps

    def listed_files(self, folder: str, manifest: Manifest, rank: int) -> list[ListedFile]:
        def content_of(file: File) -> Content:
            return KnownBytes(manifest.payload_of(file.name).fill, file.size_bytes, cut_off=not manifest.complete)

        return [
            ListedFile(key_in(folder, file.name), partial(content_of, file)) for file in manifest.plan.files_of(rank)
        ]


def unchecked_reading_steps(tier: Tier, folder: str, plan: Plan, rank: int) -> list[TimedStep]:
    """For a checkpoint with no manifest, such as DLIO's."""
    return [
        partial(tier.streamer.read, tier.storage, key_in(folder, name), size_bytes, None)
        for name, size_bytes in plan.files_of(rank)
    ]
