import torch
from torch import nn
from torch.nn.functional import normalize

from gradhive import Loss


class Towers(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.roles = setup.schema.retrieval
        setup.table("rows", 16, [self.roles.user, self.roles.item], initializer="normal(std=0.1)")
        setup.optimizer("adam(lr=0.03)")

    def forward(self, batch, cx):
        user, item = cx.embedding(self.roles.user), cx.embedding(self.roles.item)
        return {"prediction": (user * item).sum(1), "user": user, "item": item}

    def loss(self, outputs, batch):
        return Loss.in_batch_softmax(outputs["user"], outputs["item"], batch)


class NextItem(nn.Module):
    """The user's vector is made from their last item alone."""

    def __init__(self, setup):
        super().__init__()
        setup.table("items", 16, ["history", "item", "negatives"], initializer="normal(std=0.1)")
        setup.optimizer("adam(lr=0.03)")
        self.step = nn.Linear(16, 16)

    def transform(self, batch, cx):
        batch.sample_negatives(50, cx.seed)

    def forward(self, batch, cx):
        rows, mask = cx.sequence("history")
        last = rows[torch.arange(batch.records), (mask.sum(1) - 1).clamp_min(0)]
        user, item = self.step(last), cx.embedding("item")
        return dict(prediction=(user * item).sum(1), user=user, item=item, others=cx.negatives())

    def loss(self, outputs, batch):
        return Loss.sampled_softmax(outputs["user"], outputs["item"], outputs["others"], batch)


class TwoTower(nn.Module):
    """The built-in `two_tower`, with its defaults."""

    def __init__(self, setup):
        super().__init__()
        setup.table("embedding", 64, ["user", "item"])
        self.user, self.item = (nn.ModuleDict({"output": nn.Linear(64, 64)}) for _ in range(2))

    def forward(self, batch, cx):
        user = normalize(self.user["output"](cx.embedding("user")))
        item = normalize(self.item["output"](cx.embedding("item")))
        return {"prediction": (user * item).sum(1) / 0.15, "user": user, "item": item}

    def loss(self, outputs, batch):
        return Loss.in_batch_softmax(outputs["user"] / 0.15, outputs["item"], batch)
