"""Write optimizer_reference.json: PyTorch's weights after a few steps of each optimizer.

FTRL, which PyTorch lacks, follows Algorithm 1 of McMahan et al., "Ad Click Prediction" (2013).
The paper has no schedule: a factor weighs the gradient in z, which scales the step.
"""

import json
import math
from pathlib import Path

import torch
from torch import optim

torch.manual_seed(0)
START = torch.randn(21)
# Shrinking gradients make AMSGrad differ from Adam.
GRADIENTS = [torch.randn(21) * 0.7**step for step in range(12)]
FACTORS = [1.0] * 6 + [0.5] * 6
ADAM = {"lr": 0.1, "betas": (0.8, 0.6), "weight_decay": 0.1}
CASES = {
    "sgd(lr=0.1)": (optim.SGD, {"lr": 0.1}),
    "sgd(lr=0.1,momentum=0.9,weight_decay=0.1)": (
        optim.SGD,
        {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
    ),
    "sgd(lr=0.1,momentum=0.9,nesterov=true)": (
        optim.SGD,
        {"lr": 0.1, "momentum": 0.9, "nesterov": True},
    ),
    "adam": (optim.Adam, {}),
    "adam(lr=0.1,beta1=0.8,beta2=0.6,weight_decay=0.1)": (optim.Adam, ADAM),
    "amsgrad(lr=0.1,beta1=0.8,beta2=0.6,weight_decay=0.1)": (optim.Adam, ADAM | {"amsgrad": True}),
    "adamw": (optim.AdamW, {}),
    "adamw(lr=0.1,beta1=0.8,beta2=0.6,weight_decay=0.1,amsgrad=true)": (
        optim.AdamW,
        ADAM | {"amsgrad": True},
    ),
    "adagrad": (optim.Adagrad, {}),
    "adagrad(lr=0.1,initial_accumulator=0.5,eps=0.01,weight_decay=0.1)": (
        optim.Adagrad,
        {"lr": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01, "weight_decay": 0.1},
    ),
    "rmsprop": (optim.RMSprop, {}),
    "rmsprop(momentum=0.5,weight_decay=0.1)": (
        optim.RMSprop,
        {"momentum": 0.5, "weight_decay": 0.1},
    ),
    "rmsprop(alpha=0.9,centered=true)": (optim.RMSprop, {"alpha": 0.9, "centered": True}),
}


def with_torch(kind, options):
    weights = START.clone().requires_grad_()
    optimizer = kind([weights], **options)
    rate = optimizer.param_groups[0]["lr"]
    for gradient, factor in zip(GRADIENTS, FACTORS, strict=True):
        optimizer.param_groups[0]["lr"] = rate * factor
        weights.grad = gradient.clone()
        optimizer.step()
    return weights.tolist()


def ftrl(index, alpha, beta, l1, l2):
    w, n = START[index].item(), 0.0
    # The paper starts from zeros. This is the `z` from which it would solve our first weight.
    z = -w * (beta / alpha + l2) - math.copysign(l1, w) if w else 0.0
    for gradient, factor in zip(GRADIENTS, FACTORS, strict=True):
        g = gradient[index].item()
        z += factor * g - (math.sqrt(n + g * g) - math.sqrt(n)) / alpha * w
        n += g * g
        shrunk = z - math.copysign(l1, z)
        w = 0.0 if abs(z) <= l1 else -shrunk / ((beta + math.sqrt(n)) / alpha + l2)
    return w


results = {name: with_torch(*case) for name, case in CASES.items()}
results["ftrl"] = [ftrl(i, 0.1, 1e-4, 0, 0) for i in range(21)]
results["ftrl(lr=0.5,beta=0.5,l1=1,l2=0.2)"] = [ftrl(i, 0.5, 0.5, 1, 0.2) for i in range(21)]
reference = {
    "torch": torch.__version__,
    "start": START.tolist(),
    "gradients": [gradient.tolist() for gradient in GRADIENTS],
    "factors": FACTORS,
    "results": results,
}
Path(__file__).with_suffix(".json").write_text(json.dumps(reference) + "\n")
