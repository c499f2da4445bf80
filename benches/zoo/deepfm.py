"""The built-in `deepfm`, as a Python plugin."""

from collections.abc import Sequence

from torch import Tensor, nn

import gradhive


class DeepFm(nn.Module):
    def __init__(
        self,
        setup: gradhive.Setup,
        dim: int = 16,
        hidden: Sequence[int] = (256, 128),
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        schema = setup.schema
        # A row is a vector, and then the first-order weight.
        setup.table("embedding", dim + 1, schema.sparse_names)
        self.mlp = nn.Sequential()
        width = len(schema.sparse) * dim + schema.dense_width
        for outputs in hidden:
            self.mlp.append(linear(width, outputs))
            self.mlp.extend([nn.BatchNorm1d(outputs)] if batch_norm else [])
            self.mlp.append(nn.ReLU(inplace=True))
            self.mlp.extend([nn.Dropout(dropout)] if dropout else [])
            width = outputs
        self.mlp.append(linear(width, 1))

    def forward(self, batch: gradhive.Batch, cx: gradhive.Context) -> Tensor:
        inputs, score = cx.factorization("embedding")
        layers = list(self.mlp)
        while layers:
            layer = layers.pop(0)
            if isinstance(layer, nn.Linear) and layers and isinstance(layers[0], nn.ReLU):
                inputs = gradhive.linear_relu(inputs, layer.weight, layer.bias)
                layers.pop(0)
            else:
                inputs = layer(inputs)
        return score + inputs


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
