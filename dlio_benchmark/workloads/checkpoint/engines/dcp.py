"""torch.distributed.checkpoint, over a gloo process group of the MPI job's ranks."""

import os
import socket
import warnings
from datetime import timedelta
from operator import or_
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from dlio_benchmark import machine
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.checkpoint.engines.libraries import MARK_KEY, Library, Tensors
from dlio_benchmark.workloads.checkpoint.models.shares import Piece

_PATIENCE = timedelta(days=1)  # a rank that is stuck is the watchdog's to report


class DistributedCheckpoint(Library):
    """Every method is a collective."""

    loads_in_place = True

    def __init__(self, context: RunContext) -> None:
        self._rank, self._is_asynchronous = context.rank, context.settings.run.engine_async
        self._is_subset = context.settings.checkpoint.mode == "subset"
        warnings.filterwarnings("ignore", module="torch.distributed")  # such as that the folder holds our manifest
        _join_process_group(context)

    def save(self, path: Path, tensors: Tensors, mark: str, durable: bool, watch: Stopwatch) -> None:
        state = {f"{MARK_KEY}.{self._rank}.{mark}": mark} | {piece.name: tensor for piece, tensor in tensors.items()}
        options = {
            "storage_writer": dcp.FileSystemWriter(path.parent, sync_files=durable),
            "planner": _Saving(tensors, self._is_subset),
        }
        if not self._is_asynchronous:
            dcp.save(state, **options)
            return
        with watch.part("blocked_seconds"):
            saved = dcp.async_save(state, **options)
        saved.result()

    def load(self, path: Path, tensors: Tensors) -> Tensors:
        dcp.load({}, storage_reader=dcp.FileSystemReader(path.parent), planner=_Loading(tensors))
        return tensors


def _chunk_of(piece: Piece) -> Any:
    offsets = torch.Size([piece.rows.start, *[0] * len(piece.shape[1:])])
    return ChunkStorageMetadata(offsets, torch.Size(piece.shape))


class _Saving(dcp.DefaultSavePlanner):  # type: ignore[misc]
    """It says which rows of the whole each tensor is, as a DTensor would."""

    def __init__(self, tensors: Tensors, is_subset: bool) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._is_subset = is_subset
        self._pieces = {piece.name: piece for piece in tensors}

    def create_local_plan(self) -> Any:
        self.plan = SavePlan([self._item(name, value) for name, value in self.state_dict.items()])
        return self.plan

    def create_global_plan(self, all_plans: Any) -> Any:
        """A subset leaves rows of each tensor unwritten, which the default planner would refuse."""
        if not self._is_subset:
            return super().create_global_plan(all_plans)
        self.global_plan, self.metadata = create_default_global_save_plan(all_plans)
        return self.global_plan, self.metadata

    def lookup_object(self, index: Any) -> Any:
        return self.state_dict[index.fqn]

    def _item(self, name: str, value: Any) -> Any:
        if not (piece := self._pieces.get(name)):
            return WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)
        data = TensorWriteData(
            _chunk_of(piece), TensorProperties.create_from_tensor(value), torch.Size(piece.whole_shape)
        )
        return WriteItem(MetadataIndex(name, data.chunk.offsets), WriteItemType.SHARD, tensor_data=data)


class _Loading(dcp.DefaultLoadPlanner):  # type: ignore[misc]
    def __init__(self, tensors: Tensors) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces, self._tensors = (
            list(tensors),
            {(piece.name, piece.rows.start): each for piece, each in tensors.items()},
        )

    def create_local_plan(self) -> Any:
        stored = self.metadata.state_dict_metadata
        return LoadPlan(
            [
                item
                for piece in self._pieces
                for item in create_read_items_for_chunk_list(piece.name, stored[piece.name], [_chunk_of(piece)])
            ]
        )

    def lookup_tensor(self, index: Any) -> Any:
        return self._tensors[index.fqn, index.offset[0]]


def _join_process_group(context: RunContext) -> None:
    """Ranks that share one network namespace meet on loopback. Others meet at MASTER_ADDR, or at rank 0's name."""
    group = context.group
    if dist.is_initialized():  # by an earlier run of this job, which may have had other ranks
        context.run(dist.destroy_process_group)
    is_local = len(group.combine({(machine.boot_id(), os.stat("/proc/self/ns/net").st_ino)}, or_)) == 1
    if is_local:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    address, port, listener = "127.0.0.1" if is_local else os.environ.get("MASTER_ADDR", group.host), 0, None
    if context.is_root:
        server = socket.create_server(("127.0.0.1" if is_local else "", 0), backlog=context.ranks)
        port, listener = server.getsockname()[1], server.detach()
    address, port = group.broadcast((address, port))

    def join() -> None:
        store = dist.TCPStore(address, port, context.ranks, context.is_root, _PATIENCE, master_listen_fd=listener)
        dist.init_process_group("gloo", store=store, rank=context.rank, world_size=context.ranks, timeout=_PATIENCE)

    context.activity.enter("joining PyTorch's process group")
    context.run(join)
