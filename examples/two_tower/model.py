"""The model of docs/two-tower.md."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from gradhive import Batch, Context, Loss, Metric, Setup

TEMPERATURE = 0.2


class TwoTower(nn.Module):
    def __init__(self, setup: Setup, dim: int = 16) -> None:
        super().__init__()
        setup.table("items", dim, ["item_id", "history"])
        setup.table("users", dim, ["user_id"])
        setup.optimizer("adam(lr=0.01)")
        setup.loss("pointwise", Loss.for_label)
        setup.metric(Metric("rank", rank_sums, lambda all: all[0] / all[1], lower_is_better=True))
        setup.metrics(["rank", "auc"])
        setup.metric_set("ranking", ["rank"])
        self.user, self.item = nn.Linear(2 * dim, dim), nn.Linear(dim, dim)

    def forward(self, batch: Batch, cx: Context) -> dict[str, Tensor]:
        known = torch.cat([cx.embedding("user_id"), cx.embedding("history")], 1)
        user, item = normalize(self.user(known)), normalize(self.item(cx.embedding("item_id")))
        scores = user @ item.T / TEMPERATURE
        return {"scores": scores, "prediction": scores.diagonal()}

    def loss(self, outputs: dict[str, Tensor], batch: Batch) -> Loss:
        items, own = (
            batch.ids("item_id").values,
            torch.arange(batch.records).to(batch.labels.device),
        )
        is_copy = (items[:, None] == items) & (own[:, None] != own)
        losses = cross_entropy(outputs["scores"].masked_fill(is_copy, -1e9), own, reduction="none")
        clicks = batch.labels.sum().item()
        return Loss(losses @ batch.labels / max(clicks, 1), clicks)


def rank_sums(outputs: dict[str, Tensor], batch: Batch) -> Tensor:
    above = (outputs["scores"] > outputs["prediction"][:, None]).float().mean(1)
    return torch.stack([above @ batch.labels, batch.labels.sum()])
