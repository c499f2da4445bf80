"""An ordinary PyTorch DDP script: a linear regression, with each rank on its own data.

gradhive run --num-workers 2 -- python examples/run/ddp.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    inputs = torch.randn(256, 4)
    targets = inputs @ torch.tensor([[1.0], [-2.0], [3.0], [0.5]]) + dist.get_rank()

    layer = torch.nn.Linear(4, 1)
    model = DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()

    # The ranks' targets are offset by their numbers, so the bias ends near the mean rank.
    print(f"loss {loss.item():.4f}, bias {layer.bias.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
