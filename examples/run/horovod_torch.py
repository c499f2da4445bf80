"""An ordinary Horovod script: a linear regression, with each rank on its own data.

gradhive run --num-workers 2 -- python examples/run/horovod_torch.py
"""

import horovod.torch as hvd
import torch


def main() -> None:
    hvd.init()
    torch.manual_seed(hvd.rank())
    inputs = torch.randn(256, 4)
    targets = inputs @ torch.tensor([[1.0], [-2.0], [3.0], [0.5]]) + hvd.rank()

    model = torch.nn.Linear(4, 1)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = hvd.DistributedOptimizer(sgd, model.named_parameters())
    for _ in range(100):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()

    # The ranks' targets are offset by their numbers, so the bias ends near the mean rank.
    print(f"loss {loss.item():.4f}, bias {model.bias.item():.4f}")


if __name__ == "__main__":
    main()
