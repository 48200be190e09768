"""linear > logsumexp > leaky_relu twice > gelu twice"""

import torch
import torch.nn.functional as F
from torch import nn

ROWS, WIDTH = 1024, 8192


class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        y = torch.logsumexp(self.linear(x), dim=1, keepdim=True)
        return F.gelu(F.gelu(F.leaky_relu(F.leaky_relu(y))))


def get_init_inputs():
    return [WIDTH, WIDTH]


def get_inputs():
    return [torch.rand(ROWS, WIDTH)]
