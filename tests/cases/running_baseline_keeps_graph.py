# kind: backward-twice
# about: a running mean of the activations is kept on a helper object, with its graph
# check: lin.weight.grad
# %%
import torch
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
class Center:
    def __init__(self):
        self.c = None
    def __call__(self, z):
        m = z.mean(0)
        self.c = m if self.c is None else 0.9 * self.c + 0.1 * m
        return z - self.c
lin = nn.Linear(3, 3)
center = Center()
def train_step(x):
    z = lin(x)  #@ origin
    loss = center(z).pow(2).sum()
    loss.backward()  #@ culprit
    return loss.item()
# %%
hist = [train_step(x) for x in DataLoader(torch.randn(12, 3), batch_size=4)]
