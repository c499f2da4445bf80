"""A made-up log of events, and ranking metrics that are worked out with nothing from gradhive."""

import math
import random

import pandas as pd

COLUMNS = dict(user="user", item="item", time="time")


def make_log(users=400, items=120, seed=0):
    """A user mostly goes on to one of the next three items, so the order tells what is next."""
    rng, rows = random.Random(seed), []
    for user in range(users):
        item, time = int(items * rng.random() ** 2), 1_700_000_000 + rng.randrange(10_000)
        for step in range(rng.randrange(4, 14)):
            rows.append((f"u{user}", 1000 + item % items, time + 600 * step))
            item += rng.randrange(1, 4) if rng.random() < 0.9 else rng.randrange(4, 8)
    rng.shuffle(rows)
    return pd.DataFrame(rows, columns=list(COLUMNS))


def split_last(log):
    """All but each user's last event, and those."""
    last = log.sort_values("time", kind="stable").groupby("user").tail(1)
    return log.drop(last.index), last


def ranking_metrics(recommended, truth, top=10):
    ranks = truth.merge(recommended, on=["user", "item"])["rank"]
    ranks = ranks[ranks <= top]
    gains = sum(1 / math.log2(rank + 1) for rank in ranks)
    return {f"ndcg@{top}": gains / len(truth), f"hit@{top}": len(ranks) / len(truth)}


def most_popular(past, top=10):
    """What `recommend` would write if it went by counts alone."""
    order, rows = past["item"].value_counts().index, []
    for user, seen in past.groupby("user")["item"].agg(set).items():
        fresh = [item for item in order[: top + len(seen)] if item not in seen][:top]
        rows += [(user, item, rank) for rank, item in enumerate(fresh, 1)]
    return pd.DataFrame(rows, columns=["user", "item", "rank"])
