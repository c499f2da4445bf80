"""The ctr workload's DeepFM for Triton's Python backend, with the weights that gradhive trained.

It is spared some of gradhive's work: each field's ids are known to lie below `VOCAB`, so they index
one dense table, with no hash and no search. The layers run in PyTorch with frozen weights, which
was faster here than NumPy or ONNX Runtime.
"""

import json
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as triton
from torch import Tensor, nn

DENSE, FIELDS, VOCAB, DIM = 13, 26, 100_000, 16


class DeepFm(nn.Module):
    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.vectors = weights["table"][:, :DIM].contiguous()
        self.first_order = weights["table"][:, DIM].contiguous()
        self.starts = torch.arange(FIELDS) * VOCAB
        self.layers = nn.Sequential()
        for name in ("0", "1", "output"):
            layer = nn.Linear(1, 1)
            layer.weight, layer.bias = (
                nn.Parameter(weights[f"mlp.{name}.{part}"]) for part in ("weight", "bias")
            )
            self.layers.extend([layer, nn.ReLU(inplace=True)][: 1 if name == "output" else 2])

    def forward(self, ids: Tensor, dense: Tensor) -> Tensor:
        places = (ids + self.starts).view(-1)
        vectors = self.vectors.index_select(0, places).view(ids.size(0), ids.size(1), -1)
        flat, total = vectors.flatten(1), vectors.sum(1)
        pairs = 0.5 * ((total * total).sum(1) - (flat * flat).sum(1))
        first = self.first_order.index_select(0, places).view(ids.size(0), -1).sum(1)
        return torch.sigmoid(self.layers(torch.cat([flat, dense], 1)).view(-1) + pairs + first)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        path = json.loads(args["model_config"])["parameters"]["weights"]["string_value"]
        model = torch.jit.script(DeepFm(torch.load(path)).eval())
        self.model = torch.jit.optimize_for_inference(model)
        self.places = {f"C{field + 1}": (0, field) for field in range(FIELDS)}
        self.places |= {f"I{field + 1}": (1, field) for field in range(DENSE)}

    def _matrices(self, request: Any) -> list[np.ndarray]:
        """A request's ids and numbers. It has a tensor for each column, or those two matrices."""
        given = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if "ids" in given:
            return [given["ids"], given["dense"]]
        records = max(map(len, given.values()))
        both = [np.empty((FIELDS, records, 1), np.int32), np.empty((DENSE, records, 1), np.float32)]
        for name, values in given.items():
            matrix, field = self.places[name]
            both[matrix][field] = values
        return [matrix[:, :, 0].T for matrix in both]

    def execute(self, requests: list[Any]) -> list[Any]:
        ids, dense = zip(*map(self._matrices, requests))
        inputs = (
            torch.from_numpy(np.ascontiguousarray(np.concatenate(own))) for own in (ids, dense)
        )
        scores, end, replies = self.model(*inputs).numpy()[:, None], 0, []
        for own in ids:
            end += len(own)
            output = triton.Tensor("probability", scores[end - len(own) : end])
            replies.append(triton.InferenceResponse([output]))
        return replies
