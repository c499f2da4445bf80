"""Fine-tunes timm's ResNet-18 from its ImageNet weights."""

import timm
import torch
from torch import nn

import gradhive

NAME = "resnet18.a1_in1k"


class ResNet18(nn.Module):
    def __init__(self, setup: gradhive.Setup, size: int = 64) -> None:
        super().__init__()
        self.image, self.size = setup.schema.dense[0], size
        self.net = timm.create_model(NAME, pretrained=True, num_classes=setup.schema.outputs)
        setup.optimizer("adamw(lr=0.001)")
        setup.optimizer_for("net.fc", "adamw(lr=0.01)")

    def forward(self, batch: gradhive.Batch, cx: gradhive.Context) -> torch.Tensor:
        images = cx.feature(self.image.name)
        # Grey ones are [records, height, width], and those in colour end in 3.
        images = images.unsqueeze(1) if images.dim() == 3 else images.permute(0, 3, 1, 2)
        images = nn.functional.interpolate(images, self.size, mode="bilinear")
        return self.net(images.expand(-1, 3, -1, -1))
