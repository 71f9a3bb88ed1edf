"""What PyTorch's distributed checkpoint and safetensors really read, with no code of the benchmark's.

    mpirun -n N python traced_restore.py SHAPES.json FOLDER

The first job in a folder saves, and every job then loads. Each rank leaves the bytes that it read in N-RANK.json.
The state is Adam's: 16-bit weights, and three 32-bit copies.
"""

import ctypes
import json
import mmap
import os
import re
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, init_device_mesh, zeros

shapes, folder = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))


def read_so_far():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def mappings_of(path):
    """The start, the end and the resident bytes of each."""
    pattern = rf"(\w+)-(\w+) .*{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+) kB"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text())
    return [(int(start, 16), int(end, 16), 1024 * int(kib)) for start, end, kib in found]


def restart(stage, saves):
    state, place = {}, folder / f"zero{stage}"
    for name, shape in shapes.items():
        for copy, dtype, sharded_from in [("weight", torch.float16, 3), *((each, torch.float32, 1) for each in "abc")]:
            placement = Shard(0) if stage >= sharded_from else Replicate()
            state[f"{copy}.{name}"] = zeros(shape, dtype=dtype, device_mesh=mesh, placements=[placement])
    if saves:
        dcp.save(state, checkpoint_id=place)
    dcp.load(state, checkpoint_id=place)  # which also imports what it needs
    before = read_so_far()
    dcp.load(state, checkpoint_id=place)
    return read_so_far() - before


def serve(ways):
    """As a tensor-parallel server loads: each rank its rows of each matrix. The figure is of the pages it touched."""
    path, place = folder / f"{ranks}-{rank}-{ways}.safetensors", rank % ways
    safetensors.torch.save_file({name: torch.zeros(shape, dtype=torch.float16) for name, shape in shapes.items()}, path)
    with path.open() as file:  # cold and with no read-ahead, or the kernel would map their neighbours too
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with safetensors.safe_open(path, "pt") as file:
        for start, end, _ in mappings_of(path):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_RANDOM)
        header_bytes = sum(size_bytes for *_, size_bytes in mappings_of(path))
        for name, shape in shapes.items():
            rows = slice(place * shape[0] // ways, (place + 1) * shape[0] // ways)
            (file.get_slice(name)[rows] if len(shape) > 1 else file.get_tensor(name)).clone()
        return sum(size_bytes for *_, size_bytes in mappings_of(path)) - header_bytes


is_first = not (folder / "zero0").exists()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
mesh = init_device_mesh("cpu", (ranks,))
dist.barrier()
figures = {f"ZeRO {stage}": restart(stage, is_first) for stage in (0, 1, 3)}
figures |= {} if is_first else {f"serve {ways}": serve(ways) for ways in (1, 2)}
(folder / f"{ranks}-{rank}.json").write_text(json.dumps(figures))
