"""Train DeepFM for 50 steps in plain PyTorch, from the export in start/.

Prints how far the result is from the export in trained/, and how far the weights moved.
"""

import csv
import itertools
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

STEPS, MINIBATCH, DIM = 50, 32, 4


def load(job):
    tensors = {}
    for path in Path(job, "model").glob("*.safetensors"):
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, info in json.loads(data[8:start]).items():
            begin, end = (start + offset for offset in info["data_offsets"])
            dtype = {"F32": torch.float32, "I64": torch.int64}[info["dtype"]]
            values = torch.frombuffer(bytearray(data[begin:end]), dtype=dtype)
            tensors[name] = values.view(info["shape"])
    return tensors


def forward(weights, dense, rows):
    looked_up = weights["embedding.rows"][rows]
    vectors, first = looked_up[..., :DIM], looked_up[..., DIM]
    x = torch.cat([vectors.flatten(1), dense], 1)
    for layer in ("mlp.0", "mlp.1"):
        x = F.linear(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"]).relu()
    deep = F.linear(x, weights["mlp.output.weight"], weights["mlp.output.bias"])
    return first.sum(1) + (vectors[:, 0] * vectors[:, 1]).sum(1) + deep[:, 0]


recipe, start, trained = sys.argv[1], load("start"), load("trained")
ids = json.loads(Path("ids.json").read_text())
records = list(csv.DictReader(Path("train.csv").read_text().splitlines()))
numbers = torch.tensor([[float(r[c]) for c in ("x1", "x2", "w", "label")] for r in records])
dense = (numbers[:, :2] - numbers[:, :2].mean(0)) / numbers[:, :2].std(0, correction=0)
hashed = torch.tensor([[ids[r["user"]], ids[r["item"]]] for r in records])
rows = torch.searchsorted(start["embedding.ids"], hashed)
assert torch.equal(start.pop("embedding.ids")[rows], hashed)

weights = {name: tensor.clone().requires_grad_() for name, tensor in start.items()}
if recipe == "lanes":
    lanes = 3
    optimizers = [
        torch.optim.Adam([w for name, w in weights.items() if name.startswith("mlp")], 0.005),
        torch.optim.Adagrad([weights["embedding.rows"]], 0.1, initial_accumulator_value=0.01),
    ]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(each, STEPS) for each in optimizers]
else:
    lanes, optimizers, schedules = 1, [torch.optim.SGD(weights.values(), 0.5)], []

batches = itertools.cycle(torch.arange(len(records)).split(lanes * MINIBATCH))
for batch in itertools.islice(batches, STEPS):
    weight, label = numbers[batch, 2], numbers[batch, 3]
    logits = forward(weights, dense[batch], rows[batch])
    total = F.binary_cross_entropy_with_logits(logits, label, weight, reduction="sum")
    (total / weight.sum()).backward()
    if recipe == "clipped":
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.2)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    for schedule in schedules:
        schedule.step()

distances = [
    max((weights[name] - other[name]).abs().max().item() for name in weights)
    for other in (trained, start)
]
print(json.dumps(distances))
