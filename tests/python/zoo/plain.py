"""Modules that know nothing of gradhive but its two layers."""

import torch
from torch import nn

import gradhive


class Ranker(nn.Module):
    def __init__(self, rows=100, dim=4, layers=gradhive):
        super().__init__()
        self.users, self.bias = layers.Embedding(rows, dim), layers.Embedding(rows, 1)
        self.items = layers.Embedding(rows, dim, padding_idx=0)
        self.bag = layers.EmbeddingBag(rows, dim, mode="max", padding_idx=0)
        self.head = nn.Linear(3 * dim + 1, 1)
        nn.init.zeros_(self.bias.weight)
        nn.init.normal_(self.users.weight, std=0.05)

    def forward(self, user, item, seen, x):
        known = self.items(seen).sum(1) / (seen > 0).sum(1, keepdim=True).clamp_min(1)
        parts = [self.users(user) * self.items(item), known, self.bag(seen), x[:, None]]
        return self.head(torch.cat(parts, 1)) + self.bias(item)


class Offsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = gradhive.EmbeddingBag(100, 1)

    def forward(self, seen, offsets):
        return self.bag(seen, offsets)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = gradhive.Embedding(100, 1)

    def forward(self, user):
        return self.rows(user + 20)


class Shared(Shifted):
    def forward(self, user, item):
        return self.rows(user) + self.rows(item)


class Unnamed(Shifted):
    def forward(self, users):
        return self.rows(users)


class Tied(Shifted):
    def forward(self, user):
        return self.rows(user) * self.rows.weight.sum()
