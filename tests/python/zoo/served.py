"""Models for the tests of `gradhive serve`."""

import os
import time
from pathlib import Path

import torch
from torch import nn

import gradhive

RAISES, ABORTS, WAITS, IS_NAN = 1001, 1002, 1003, 1004


class Touchy(nn.Module):
    """Its dense feature `x` is not scaled, and four values of it make the model misbehave."""

    def __init__(self, setup):
        super().__init__()
        setup.table("embedding", 4, [*setup.schema.sparse_names, "pair"])
        self.head = nn.Linear(4 + setup.schema.dense_width, 1)
        self.epochs = 0

    def transform(self, batch, context):
        batch.set_ids("pair", gradhive.cross_id(batch.ids("user").values, batch.ids("item").values))

    def end_of_epoch(self, epoch):
        self.epochs += 1

    def forward(self, batch, cx):
        x = cx.feature("x")
        if (x == RAISES).any():
            self.head.weight.data += 1
            raise ValueError("that x is unlucky")
        if (x == ABORTS).any():
            # Its child has the socket too, and must neither hide the death nor outlive it.
            if (child := os.fork()) == 0:
                time.sleep(3600)
            Path(f"child-{child}").touch()
            os.abort()
        if (x == WAITS).any():
            Path("waiting").touch()
            while not Path("go").exists():
                time.sleep(0.01)
        pooled = cx.table("embedding").sum(1)
        prediction = self.head(torch.cat([pooled, batch.dense()], 1)) + 0.1 * self.epochs
        prediction = prediction.masked_fill((x == IS_NAN)[:, None], torch.nan)
        others = {"pooled": pooled, "twice": 2 * x, "total": x.sum(), "pairs": x[:, None] * x}
        return {"prediction": prediction, **others}


class Listwise(Touchy):
    """A record's score depends on the others in its batch."""

    def forward(self, batch, cx):
        prediction = super().forward(batch, cx)["prediction"]
        return prediction - prediction.mean()


class Unmasked(Touchy):
    """A record's score depends on the longest list in its batch."""

    def forward(self, batch, cx):
        return (
            super().forward(batch, cx)["prediction"]
            + cx.sequence("seen").rows.mean((1, 2))[:, None]
        )
