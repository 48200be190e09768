"""linear > minus a vector > mean > logsumexp > gelu > plus the input"""

import torch
import torch.nn.functional as F
from torch import nn

ROWS, WIDTH = 2048, 8192


class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)
        self.offset = nn.Parameter(torch.randn(out_features))

    def forward(self, x):
        original = x.clone().detach()
        y = (self.linear(x) - self.offset).mean(dim=1, keepdim=True)
        return F.gelu(torch.logsumexp(y, dim=1, keepdim=True)) + original


def get_init_inputs():
    return [WIDTH, WIDTH]


def get_inputs():
    return [torch.rand(ROWS, WIDTH)]
