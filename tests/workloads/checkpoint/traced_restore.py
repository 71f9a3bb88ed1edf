"""What PyTorch's distributed checkpoint and safetensors really read, with no code of the benchmark's.

    mpirun -n N python traced_restore.py save|load|serve SHAPES.json FOLDER ZERO_STAGE

Each rank prints the bytes that it read. The state is Adam's: 16-bit weights, and three 32-bit copies.
"""

import json
import os
import re
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, init_device_mesh, zeros

action, shapes, folder, stage = (
    sys.argv[1],
    json.loads(Path(sys.argv[2]).read_text()),
    Path(sys.argv[3]),
    int(sys.argv[4]),
)
rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))


def read_so_far():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def mapped_bytes(path):
    """The pages of the file that this process has touched."""
    found = re.findall(rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text())
    return 1024 * sum(map(int, found))


def restore():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}.{action}{ranks}", rank=rank, world_size=ranks)
    mesh, state = init_device_mesh("cpu", (ranks,)), {}
    for name, shape in shapes.items():
        for copy, dtype, sharded_from in [("weight", torch.float16, 3), *((each, torch.float32, 1) for each in "abc")]:
            placement = Shard(0) if stage >= sharded_from else Replicate()
            state[f"{copy}.{name}"] = zeros(shape, dtype=dtype, device_mesh=mesh, placements=[placement])
    if action == "save":
        dcp.save(state, checkpoint_id=folder)
        return 0
    dcp.load(state, checkpoint_id=folder)  # which also imports what it needs
    before = read_so_far()
    dcp.load(state, checkpoint_id=folder)
    return read_so_far() - before


def serve():
    """As a tensor-parallel server loads: each rank its rows of each matrix."""
    path = folder.with_suffix(f".{rank}.safetensors")
    safetensors.torch.save_file({name: torch.zeros(shape, dtype=torch.float16) for name, shape in shapes.items()}, path)
    with safetensors.safe_open(path, "pt") as file:
        for name, shape in shapes.items():
            rows = shape[0] // ranks
            (file.get_slice(name)[rank * rows : (rank + 1) * rows] if len(shape) > 1 else file.get_tensor(name)).clone()
        return mapped_bytes(path)


os.write(1, f"{rank} {serve() if action == 'serve' else restore()}\n".encode())
