"""Write metrics_reference.json: scikit-learn's metrics on seeded predictions."""

import json
from itertools import permutations
from pathlib import Path

import numpy as np
import sklearn
from sklearn import metrics

rng = np.random.default_rng(0)
RECORDS = 120


def draws(*shape):
    # Eighths give ties, and are exact in float32.
    return np.round(rng.normal(size=shape) * 8) / 8


def errors(truth, predicted, weights):
    return {
        "mae": metrics.mean_absolute_error(truth, predicted, sample_weight=weights),
        "rmse": metrics.root_mean_squared_error(truth, predicted, sample_weight=weights),
    }


def classes(truth, probabilities, weights):
    return {
        "accuracy": metrics.accuracy_score(truth, probabilities.argmax(1), sample_weight=weights),
        "logloss": metrics.log_loss(truth, probabilities, sample_weight=weights),
    }


def ranking(positive, scores, weights, groups):
    weights = np.ones(RECORDS) if weights is None else weights
    areas, sizes, recalls = [], [], []
    for group in np.unique(groups):
        own = (groups == group) & (weights > 0)
        y, score, weight = positive[own], scores[own], weights[own]
        if y.any() and not y.all():
            areas.append(metrics.roc_auc_score(y, score, sample_weight=weight))
            sizes.append(weight.sum())
        if y.any():
            recalls.append(in_top(2, score) @ (y * weight) / (y * weight).sum())
    return {"gauc": np.average(areas, weights=sizes), "recall@2": np.mean(recalls)}


def in_top(k, scores):
    """How often each score is in the top k, over every way to break ties."""
    orders = [np.lexsort((order, -scores)) for order in permutations(range(len(scores)))]
    return np.mean([order.argsort() < k for order in orders], 0)


def case(kind, weights):
    groups = np.arange(RECORDS) % 24
    predictions = draws(RECORDS, 4 if kind == "multiclass" else 1)
    if kind == "binary":
        positive = 1 / (1 + np.exp(-predictions[:, 0]))
        truth = (rng.random(RECORDS) < positive).astype(int)
        expected = classes(truth, np.stack([1 - positive, positive], 1), weights)
        expected |= errors(truth, positive, weights)
        expected["auc"] = metrics.roc_auc_score(truth, positive, sample_weight=weights)
        expected |= ranking(truth > 0, positive, weights, groups)
    elif kind == "multiclass":
        truth = (predictions + draws(RECORDS, 4)).argmax(1)
        softmax = np.exp(predictions) / np.exp(predictions).sum(1, keepdims=True)
        expected = classes(truth, softmax, weights)
        hits = [in_top(2, scores)[own] for scores, own in zip(predictions, truth)]
        expected["recall@2"] = np.average(hits, weights=weights)
    else:
        truth = draws(RECORDS)
        expected = errors(truth, predictions[:, 0], weights)
        expected |= ranking(truth > 0, predictions[:, 0], weights, groups)
    return {
        "kind": kind,
        "predictions": predictions.ravel().tolist(),
        "truth": truth.tolist(),
        "weights": None if weights is None else weights.tolist(),
        "groups": groups.tolist(),
        "expected": expected,
    }


kinds = ("binary", "multiclass", "regression")
cases = [case(kind, weights) for kind in kinds for weights in (None, abs(draws(RECORDS)))]
reference = {"scikit-learn": sklearn.__version__, "cases": cases}
Path(__file__).with_suffix(".json").write_text(json.dumps(reference) + "\n")
