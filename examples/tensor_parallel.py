"""Shards a model over several processes, and compiles each one's part, with its collectives, to an engine.

Usage: torchrun --nproc-per-node 2 examples/tensor_parallel.py
It uses NCCL if there is a GPU for each process, and otherwise gloo on the CPU.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import kilnrt
from kilnrt.dynamo_backend import backend

WIDTH, HIDDEN = 64, 256


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class SummedOverRanks(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x)
        return x


def shard_by_hand(model: nn.Sequential) -> nn.Module:
    """Each rank keeps some of every block's hidden units."""

    def own(weight: torch.Tensor, axis: int) -> nn.Parameter:
        return nn.Parameter(weight.chunk(dist.get_world_size(), axis)[dist.get_rank()].clone())

    for block in model:
        block.up.weight, block.up.bias = own(block.up.weight, 0), own(block.up.bias, 0)
        block.down.weight = own(block.down.weight, 1)
        block.down = nn.Sequential(block.down, SummedOverRanks())
    return model.eval()


def shard_with_dtensor(model: nn.Module, device: str) -> nn.Module:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    return parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")

    torch.manual_seed(0)
    whole = nn.Sequential(Block(), Block()).eval().to(device)
    example, x = torch.randn(2, 8, WIDTH).to(device)
    by_hand, by_dtensor = (
        shard_by_hand(copy.deepcopy(whole)),
        shard_with_dtensor(copy.deepcopy(whole), device),
    )
    options = {"require_full_compilation": True}
    compiled = {
        "kilnrt.compile": kilnrt.compile(by_hand, [example], **options),
        "torch.compile": torch.compile(by_dtensor, backend=backend, options=options),
    }
    for name, fast in compiled.items():
        torch.testing.assert_close(fast(x), whole(x), rtol=1e-4, atol=1e-5)
        print(f"Rank {dist.get_rank()} on {device}: {name} matches the single-process model.\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
