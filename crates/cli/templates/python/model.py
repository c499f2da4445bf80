"""A click model: an MLP over the embedding of each sparse feature and the dense features."""

import torch
from torch import nn

import gradhive


class Clicks(nn.Module):
    # The keyword arguments are the job's `model_params`.
    def __init__(self, setup: gradhive.Setup, dim: int = 16, hidden: int = 64) -> None:
        super().__init__()
        schema = setup.schema
        # A table lives on the servers, and gets a row for each id that training meets.
        setup.table("embedding", dim, schema.sparse_names)
        setup.optimizer("adam(lr=0.01)")
        self.mlp = nn.Sequential(
            nn.Linear(len(schema.sparse) * dim + schema.dense_width, hidden),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(hidden, schema.outputs),
        )

    def forward(self, batch: gradhive.Batch, cx: gradhive.Context) -> torch.Tensor:
        vectors = cx.table("embedding")  # [records, features, dim]
        logits: torch.Tensor = self.mlp(torch.cat([vectors.flatten(1), cx.dense()], dim=1))
        return logits

    def loss(self, outputs: torch.Tensor, batch: gradhive.Batch) -> gradhive.Loss:
        return gradhive.Loss.for_label(outputs, batch)
