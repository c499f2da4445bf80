"""Modules that move over by swapping their embedding layers, against the same ones in PyTorch."""

import pandas as pd
import pytest
import torch
from conftest import ZOO
from serving import clicks, train
from torch import nn

import gradhive

DATA = pd.DataFrame(clicks(600))


def in_pytorch(model):
    """The module with PyTorch's own layers, in which a value's row is the one after its number."""
    from plain import Ranker

    module, items, users = Ranker(21, layers=nn), range(20), [f"u{own}" for own in range(20)]
    tables = dict(users=("user", users), bias=("item", items), items=("item", items))
    state = model.state_dict()
    for table, (feature, values) in (tables | dict(bag=("seen", items))).items():
        rows = torch.from_numpy(model.rows(feature, values, table=table))
        state[f"{table}.weight"] = torch.cat([torch.zeros_like(rows[:1]), rows])
    module.load_state_dict(state)
    return module


def test_a_swapped_module_predicts_and_steps_as_it_did_in_pytorch(monkeypatch):
    monkeypatch.syspath_prepend(ZOO)
    keys = dict(optimizer="sgd(lr=0.5)", minibatch_size=600, grads_to_wait=1, num_workers=1)
    first = train("first", "plain.Ranker", **keys).load()
    second = train("second", "plain.Ranker", num_epochs=2, **keys).load()
    assert 0.03 < first.table("users")[1].std() < 0.07 and first.table("items")[1].std() > 0.7

    seen = [torch.tensor(own, dtype=torch.int64) + 1 for own in DATA["seen"]]
    inputs = [DATA["user"].str[1:].astype(int) + 1, DATA["item"] + 1]
    inputs = [*map(torch.tensor, inputs), nn.utils.rnn.pad_sequence(seen, batch_first=True)]
    module = in_pytorch(first)
    logits = module(*inputs, torch.tensor(DATA["x"]).float()).flatten()
    said = torch.tensor(first.predict(DATA)["probability"]).float()
    torch.testing.assert_close(said, logits.sigmoid())
    truth = torch.tensor(DATA["click"]).float()
    nn.functional.binary_cross_entropy_with_logits(logits, truth).backward()
    torch.optim.SGD(module.parameters(), lr=0.5).step()
    torch.testing.assert_close(in_pytorch(second).state_dict(), module.state_dict())


def test_a_bag_with_offsets_gets_its_lists_end_to_end():
    model = train("job", "plain.Offsets", num_workers=1).load()
    rows = model.rows("seen", range(20))[:, 0]
    means = torch.tensor([rows[own].mean() if own else 0.0 for own in DATA["seen"]]).float()
    said = torch.tensor(model.predict(DATA)["probability"]).float()
    torch.testing.assert_close(said, means.sigmoid())


@pytest.mark.parametrize(
    "model, words",
    [
        ("Shifted", "with nothing added"),
        ("Shared", "the same `namespace`"),
        ("Unnamed", "gets the feature of its name.*user"),
        ("Tied", "`weight` can't be read"),
    ],
)
def test_what_would_mean_something_else_on_the_servers_is_refused(model, words):
    with pytest.raises(gradhive.Error, match=words):
        train("job", f"plain.{model}", num_workers=1)
