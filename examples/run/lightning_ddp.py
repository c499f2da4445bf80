"""An ordinary Lightning script: a linear regression, with each rank on its own data.

gradhive run --num-workers 2 -- python examples/run/lightning_ddp.py
"""

import os

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        targets = inputs @ inputs.new_tensor([[1.0], [-2.0], [3.0], [0.5]]) + self.global_rank
        return torch.nn.functional.mse_loss(self.layer(inputs), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main() -> None:
    trainer = lightning.Trainer(
        strategy="ddp",
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=1,
        barebones=True,
    )
    torch.manual_seed(trainer.global_rank)
    model = Regression()
    trainer.fit(model, (torch.randn(256, 4) for _ in range(100)))
    # The ranks' targets are offset by their numbers, so the bias ends near the mean rank.
    print(f"node {trainer.node_rank}, bias {model.layer.bias.item():.4f}")


if __name__ == "__main__":
    main()
