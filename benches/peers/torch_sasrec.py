"""The zoo's `sasrec` in plain PyTorch, with its defaults. It prints its records a second as JSON.

Run it as `torch_sasrec.py LOG.csv PROCESSES`. The processes share two cores.
"""

import json
import os
import sys
import tempfile
import time
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed, nn
from torch.nn import functional

DIM, HEADS, LAYERS, NEGATIVES, DROPOUT, LENGTH = 64, 2, 2, 512, 0.5, 50
STEP_RECORDS, WARM_STEPS, STEPS = 176, 20, 256
Ints: TypeAlias = NDArray[np.int64]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(DIM) for _ in range(2))
        self.attend, self.join = nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM)
        self.widen, self.narrow = nn.Linear(DIM, 2 * DIM), nn.Linear(2 * DIM, DIM)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        parts = self.attend(self.norms[0](x)).view(*x.shape[:2], 3, HEADS, -1)
        queries, keys, values = parts.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, bias)
        x = x + functional.dropout(self.join(attended.transpose(1, 2).reshape_as(x)), DROPOUT)
        return x + functional.dropout(self.narrow(self.widen(self.norms[1](x)).relu()), DROPOUT)


class SasRec(nn.Module):
    def __init__(self, items: int) -> None:
        super().__init__()
        self.items = nn.Embedding(items, DIM)
        nn.init.uniform_(self.items.weight, -0.1, 0.1)
        self.norms = nn.ModuleList(nn.LayerNorm(DIM) for _ in range(2))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, given: dict[str, Tensor]) -> Tensor:
        positions, ids = given["positions"], [given[own] for own in ("ids", "targets", "sampled")]
        rows, targets, sampled = self.items(torch.cat(ids)).split(list(map(len, ids)))
        along = torch.arange(positions.shape[1])
        distances, slopes = along[:, None] - along, 0.5 * 0.25 ** torch.arange(HEADS)
        is_hidden = (distances < 0) | (distances > positions[:, None, :, None])
        bias = (-distances * slopes[:, None, None]).masked_fill(is_hidden, -torch.inf)
        x = functional.dropout(self.norms[0](rows), DROPOUT).view(*positions.shape, DIM)
        for block in self.blocks:
            x = block(x, bias)
        users = self.norms[1](x.flatten(0, 1).index_select(0, given["slots"]))
        others = torch.addmm(given["offsets"], users, sampled.T).masked_fill(given["hits"], -1e30)
        scores = torch.cat([(users * targets).sum(1, keepdim=True), others], 1)
        return -scores.log_softmax(1)[:, 0].mean()


def first_slots(lengths: Ints) -> Ints:
    """Where each history starts. They go longest first, each in the row that it fills best."""
    longest = int(lengths.max())
    starts = np.zeros_like(lengths)
    by_room: list[list[int]] = [[] for _ in range(longest + 1)]
    rows = 0
    for history in np.argsort(-lengths).tolist():
        length = int(lengths[history])
        room = next((own for own in range(length, longest) if by_room[own]), longest)
        row = by_room[room].pop() if room < longest else rows
        rows, starts[history] = max(rows, row + 1), (row + 1) * longest - room
        by_room[room - length].append(row)
    return starts


def minibatch(windows: list[Ints], chances: NDArray[np.float64]) -> dict[str, Tensor]:
    lengths = np.array([len(own) - 1 for own in windows])
    longest, records = lengths.max(), np.repeat(np.arange(len(windows)), lengths)
    within = np.arange(len(records)) - (lengths.cumsum() - lengths)[records]
    slots = first_slots(lengths)[records] + within
    ids, positions = np.zeros((2, (slots.max() // longest + 1) * longest), np.int64)
    ids[slots], positions[slots] = np.concatenate([own[:-1] for own in windows]), within
    targets = np.concatenate([own[1:] for own in windows])
    sampled = np.unique(np.random.choice(len(chances), NEGATIVES, p=chances))
    columns = np.full(len(chances), len(sampled))
    columns[sampled] = np.arange(len(sampled))
    hits = np.zeros((len(windows), len(sampled) + 1), bool)
    hits[records, columns[targets]] = hits[records, columns[ids[slots]]] = True
    offsets = -np.log1p(-((1 - chances[sampled]) ** NEGATIVES)).astype("f")
    arrays = {"ids": ids, "positions": positions.reshape(-1, longest), "slots": slots}
    others = {
        "targets": targets,
        "sampled": sampled,
        "offsets": offsets,
        "hits": hits[records, :-1],
    }
    return {name: torch.from_numpy(own) for name, own in (arrays | others).items()}


def train(rank: int, file: str, processes: int, folder: str) -> None:
    torch.set_num_threads(2 // processes)
    np.random.seed(rank)
    log = pd.read_csv(file).sort_values(["user", "time"])
    items, users = pd.factorize(log["item"])[0], log["user"].to_numpy()
    windows = [
        own[max(0, end - LENGTH) : end + 1]
        for own in np.split(items, np.flatnonzero(users[1:] != users[:-1]) + 1)
        for end in range(len(own) - 1, 0, -LENGTH)
    ]
    chances = np.sqrt(np.bincount(items))
    chances /= chances.sum()
    model: nn.Module = SasRec(len(chances))
    table, *others = model.parameters()
    groups = [{"params": [table], "weight_decay": 0.5}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.005, fused=True)
    if processes > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file://{folder}/store", None, processes, rank)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    start = 0.0
    for step in range(WARM_STEPS + STEPS):
        start = time.perf_counter() if step == WARM_STEPS else start
        chosen = np.random.randint(len(windows), size=STEP_RECORDS // processes)
        optimizer.zero_grad()
        model(minibatch([windows[own] for own in chosen], chances)).backward()
        optimizer.step()
    if rank == 0:
        print(json.dumps({"samples_per_s": STEPS * STEP_RECORDS / (time.perf_counter() - start)}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (sys.argv[1], int(sys.argv[2]), scratch)
        torch.multiprocessing.start_processes(
            train, arguments, int(sys.argv[2]), start_method="fork"
        )
