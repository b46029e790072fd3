"""The model of test_pt2_files.py. As a script, it writes tests/data/torch-VERSION.pt2."""

from pathlib import Path

import torch
from torch import nn, randn


class Model(nn.Module):
    """Has weights that are tied, transposed, offset, expanded, empty and absent from the state dict."""

    def __init__(self, device="cpu"):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        table, matrix = (randn(6, 6, generator=generator).to(device) for _ in range(2))
        self.table = self.tied = nn.Parameter(table)
        self.turned = nn.Parameter(matrix.T)
        self.register_buffer("corner", table[1:, 2::2])
        self.register_buffer("wide", matrix[3].clone().expand(2, 6), persistent=False)
        self.register_buffer("nothing", torch.zeros(0, device=device))
        self.scale = torch.tensor(1.5, dtype=torch.bfloat16, device=device)

    def forward(self, x):
        y = (x @ self.table @ self.turned).relu_() @ self.tied + self.wide.sum(0)
        with torch.no_grad():
            y[:, ::2] = y[:, 1::2].masked_fill(x[:, :3] > 1, -torch.inf).tanh()
        y = torch.cond(x.sum() > 0, lambda y: y * 2, lambda y: y + 1, (y,)) * (x.shape[0] // 2)
        return torch.cat([y * self.scale, self.nothing]), self.corner * x.mean()


def export(device="cpu"):
    example = (randn(3, 6, device=device),)
    return torch.export.export(Model(device), example, dynamic_shapes=({0: torch.export.Dim("n", max=9)},))


if __name__ == "__main__":
    program = export()
    # The traces would name this machine's folders.
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    version = ".".join(torch.__version__.split(".")[:2])
    torch.export.save(program, Path(__file__).parents[1] / "data" / f"torch-{version}.pt2")
