"""linear > max > minus its mean over the batch > gelu"""

import torch
import torch.nn.functional as F
from torch import nn

ROWS, WIDTH = 1024, 8192


class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        y = torch.max(self.linear(x), dim=1, keepdim=True).values
        return F.gelu(y - y.mean(dim=0, keepdim=True))


def get_init_inputs():
    return [WIDTH, WIDTH]


def get_inputs():
    return [torch.rand(ROWS, WIDTH)]
