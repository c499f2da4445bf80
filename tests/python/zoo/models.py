"""Models that use each part of the contract."""

import os
import random

import numpy as np
import torch
from torch import nn

import gradhive


class Base(nn.Module):
    def __init__(self, setup, dim=16):
        super().__init__()
        setup.table("embedding", dim, setup.schema.sparse_names)
        setup.optimizer("adam(lr=0.01)")
        self.head = nn.Linear(3 * dim, 1)

    def inputs(self, cx):
        return cx.table("embedding").flatten(1)

    def forward(self, batch, cx):
        return self.head(self.inputs(cx))


class Everything(Base):
    dropout = 0.1

    def __init__(self, setup, dim=16):
        super().__init__(setup, dim)
        setup.table("extra", 4, ["pair", "negatives"])
        self.first, self.second = nn.Linear(48, 48), nn.Linear(48, 48)
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(48)
        self.frozen = nn.Linear(48, 48).requires_grad_(False)
        nn.init.eye_(self.frozen.weight)
        self.register_buffer("replaced", torch.zeros(()))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("third", torch.tensor(1 / 3))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("local", torch.tensor(-torch.inf), persistent=False)
        self.scale = 1.0

    def transform(self, batch, cx):
        users, items = batch.ids("user_id").values, batch.ids("item_id").values
        batch.set_ids("pair", gradhive.cross_id(users, items))
        generator = torch.Generator().manual_seed(cx.seed)
        batch.set_ids(
            "negatives",
            items[torch.randint(len(items), [len(items), 2 + cx.epoch], generator=generator)],
        )

    def end_of_epoch(self, epoch):
        self.scale *= 0.9

    def forward(self, batch, cx):
        hidden = self.norm(self.second(self.first(self.frozen(self.inputs(cx))).relu()))
        if self.training:
            self.replaced = self.replaced + 1
            hidden = nn.functional.dropout(hidden, self.dropout) + 0.01 * (
                random.random() + np.random.rand()
            )
        extra = cx.embedding("pair").mul_(2) - cx.sequence("negatives").mean()
        self.calls += 1
        return self.scale * self.head(hidden) + 1 / self.calls + 0.1 * extra.sum(1, keepdim=True)


class Undropped(Everything):
    """A GPU draws other random numbers, so this one draws none there."""

    dropout = 0.0

    def __init__(self, setup, dim=16):
        super().__init__(setup, dim)
        self.backbone = nn.Parameter(torch.rand(1000, 1000), requires_grad=False)

    def forward(self, batch, cx):
        _, pairs = cx.factorization("embedding")
        return super().forward(batch, cx) + self.backbone[999, 999] * pairs


class Lossy(Base):
    def __init__(self, setup, fault, dim=16):
        super().__init__(setup, dim)
        self.fault = fault
        self.register_buffer("count", torch.tensor(2**24 - 3))

    def forward(self, batch, cx):
        if self.fault == "clamp":
            self.head.weight.data.clamp_(-0.01, 0.01)
        else:
            self.count += 1
        return super().forward(batch, cx)


class Compiled(Base):
    def __init__(self, setup, dim=16):
        super().__init__(setup, dim)
        self.head = torch.compile(nn.Sequential(nn.Dropout(0.1), nn.Linear(3 * dim, 1)))

    @torch.compile(backend="aot_eager")
    def forward(self, batch, cx):
        return finish(self.head, self.inputs(cx).tanh() + 0 * batch.labels[:, None])


@torch.compiler.disable(recursive=False)
def finish(head, inputs):
    return head(inputs)


class Twin(nn.Module):
    """The built-in deepfm, by name and shape."""

    def __init__(self, setup, dim=16, hidden=()):
        super().__init__()
        schema = setup.schema
        setup.table("embedding", dim + 1, schema.sparse_names)
        inputs = len(schema.sparse) * dim + schema.dense_width
        self.mlp = nn.ModuleDict({"output": nn.Linear(inputs, 1)})

    def forward(self, batch, cx):
        inputs, score = cx.factorization("embedding")
        return score + self.mlp["output"](inputs)


class Measured(Base):
    def __init__(self, setup, dim=16):
        super().__init__(setup, dim)
        setup.loss(
            "squared", lambda out, batch: (out[:, 0].sigmoid() - batch.labels).square().mean()
        )
        setup.metric(gradhive.Metric("f1", f1_sums, lambda sums: 2 * sums[0] / sums[1:].sum()))
        setup.metric(gradhive.Metric.mean("said", lambda out, batch: out.sigmoid()))
        setup.metric(gradhive.Metric("undefined", lambda *_: [0.0], lambda sums: sums / sums))
        setup.metric_set("brief", ["f1", "undefined"])


def f1_sums(outputs, batch):
    said, truth = outputs[:, 0] > 0, batch.labels > 0
    return [(said & truth).sum(), said.sum(), truth.sum()]


class Raises(Base):
    def forward(self, batch, cx):
        return explode()


def explode():
    raise ValueError("no such luck")


class Flawed(Base):
    def __init__(self, setup, dim=16):
        super().__init__(setup, dim)
        self.unused, self.calls = nn.Linear(1, 1), 0

    def forward(self, batch, cx):
        self.calls += 1
        return super().forward(batch, cx) + self.calls


class Indexed(Base):
    def __init__(self, setup, dim=16):
        super().__init__(setup, dim)
        self.rows = nn.Parameter(torch.randn(3, 48))

    def forward(self, batch, cx):
        picked = self.rows[torch.randint(3, [batch.records, 200])].tanh().mean(1)
        return self.head(self.inputs(cx) + picked)


class Viewing(Base):
    def __init__(self, setup, dim=16):
        super().__init__(setup, dim)
        self.normed = nn.utils.spectral_norm(nn.Linear(2, 2))
        self.recurrent = nn.LSTM(2, 2)
        self.last = nn.Linear(2, 2)
        self.last.flipped = self.head.weight.t()


class Cooling(Base):
    def end_of_epoch(self, epoch):
        self.head.bias.data.add_(1)


class Curriculum(Base):
    copies = 1

    def transform(self, batch, cx):
        batch.set_ids("history", batch.ids("item_id").values[:, None].repeat(1, self.copies))

    def end_of_epoch(self, epoch):
        self.copies += 1


class Listed(Base):
    def __init__(self, setup, dim=16):
        super().__init__(setup, dim)
        self.layers = [nn.Linear(1, 1, bias=False)]

    def forward(self, batch, cx):
        return self.layers[0](super().forward(batch, cx))


class Clamping(Base):
    def forward(self, batch, cx):
        self.head.weight.data.clamp_(-0.01, 0.01)
        return super().forward(batch, cx)


class ClampingLater(Base):
    clamps = False

    def end_of_epoch(self, epoch):
        self.clamps = True

    def forward(self, batch, cx):
        if self.clamps:
            self.head.weight.data.clamp_(-0.01, 0.01)
        return super().forward(batch, cx)


class Counting(Base):
    def __init__(self, setup, dim=16, kind="int64"):
        super().__init__(setup, dim)
        self.register_buffer("count", torch.tensor(2**24 - 3, dtype=getattr(torch, kind)))
        self.step = 1 if kind == "int64" else 0.25

    def forward(self, batch, cx):
        self.count += self.step
        return super().forward(batch, cx)


class Squashed(Base):
    def forward(self, batch, cx):
        return super().forward(batch, cx).sigmoid()


class Crashes(Base):
    def __init__(self, setup, dim=16):
        os.abort()


class Wide(Base):
    def forward(self, batch, cx):
        return self.inputs(cx)


def read_pairs(file):
    if (fuse := file.with_suffix(".fuse")).exists():
        fuse.unlink()
        os.kill(os.getpid(), 9)
    for line in file.read_text().splitlines():
        record = dict(pair.split("=") for pair in line.split())
        yield {**record, "price": np.float32(record["price"]), "history": [record["item_id"]]}


class Dense(nn.Module):
    def __init__(self, setup, dim=16):
        super().__init__()
        setup.optimizer("adam(lr=0.01)")
        self.layers = nn.Sequential(nn.Linear(1, dim), nn.BatchNorm1d(dim), nn.Linear(dim, 1))

    def forward(self, batch, cx):
        return self.layers(cx.dense())


class Mixed(nn.Module):
    """Its inputs are in another order than the built-in models', and are normalised first."""

    def __init__(self, setup, dim=4):
        super().__init__()
        setup.table("embedding", dim, setup.schema.sparse_names)
        setup.optimizer("adam(lr=0.01)")
        self.norm = nn.BatchNorm1d(setup.schema.dense_width)
        inputs = setup.schema.dense_width + dim * len(setup.schema.sparse)
        self.layers = nn.Sequential(nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, batch, cx):
        return self.layers(torch.cat([self.norm(cx.dense()), cx.table("embedding").flatten(1)], 1))


class Behind(nn.Module):
    """Its inputs pass through something that doesn't leave a zero as it is."""

    def __init__(self, setup, through, dim=4):
        super().__init__()
        setup.table("embedding", dim, setup.schema.sparse_names)
        setup.optimizer("adam(lr=0.01)")
        inputs = setup.schema.dense_width + dim * len(setup.schema.sparse)
        kinds = {"norm": nn.LayerNorm(inputs), "sigmoid": nn.Sigmoid(), "gelu": nn.GELU()}
        kinds["dropout"] = nn.Dropout(0.3)
        self.before = nn.Sequential(*(kinds[name] for name in through.split("+")))
        self.deep = nn.Sequential(nn.Linear(inputs, 300), nn.ReLU())
        self.head = nn.Linear(inputs + 300, 1)

    def forward(self, batch, cx):
        inputs = self.before(torch.cat([cx.dense(), cx.table("embedding").flatten(1)], 1))
        return self.head(torch.cat([inputs, self.deep(inputs)], 1))


class Towers(nn.Module):
    """A tower for each feature but the last ones, whose units are all equal while it is zero."""

    def __init__(self, setup):
        super().__init__()
        setup.table("embedding", 4, setup.schema.sparse_names)
        setup.optimizer("adam(lr=0.01)")
        self.widths = [4, 4, 4 * (len(setup.schema.sparse) - 2)]
        self.towers = nn.ModuleList(nn.Linear(width, 8) for width in self.widths)
        for tower in self.towers:
            nn.init.zeros_(tower.bias)
        self.head = nn.Linear(24, 1)

    def forward(self, batch, cx):
        parts = cx.table("embedding").flatten(1).split(self.widths, 1)
        units = [tower(part).sigmoid() for tower, part in zip(self.towers, parts, strict=True)]
        return self.head(torch.cat(units, 1))


class Prices(nn.Module):
    def __init__(self, setup, by_hand=False):
        super().__init__()
        setup.optimizer("adagrad(lr=0.3)")
        setup.metric(gradhive.Metric.mean("error", self.errors, lower_is_better=True))
        self.layer, self.by_hand = nn.Linear(1, 1), by_hand

    def forward(self, batch, cx):
        value = self.layer(cx.dense())
        return {"prediction": 3e5 + 1e5 * value if self.by_hand else value, "raw": value}

    def loss(self, outputs, batch):
        return gradhive.Loss.for_label(outputs, batch).plus(1e-6 * outputs["raw"].mean())

    @staticmethod
    def errors(outputs, batch):
        return (outputs["prediction"][:, 0] - batch.labels).abs()


class Tally(nn.Module):
    """Each gradient moves a record's row in `visits` by exactly 1. The rest learns as usual."""

    def __init__(self, setup):
        super().__init__()
        counter = "rmsprop(lr=1,alpha=0,eps=1e-20)"
        setup.table("visits", 1, ["id"], initializer="zeros", optimizer=counter)
        setup.table("embedding", 4, ["user", "item"])
        self.head = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def forward(self, batch, cx):
        visits = cx.table("visits").flatten(1)
        return self.head(cx.table("embedding").flatten(1)) + visits - visits.detach()
