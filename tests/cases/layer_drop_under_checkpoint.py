# kind: checkpoint-mismatch
# about: LayerDrop draws from Python's random inside a checkpointed stack
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
import random
from torch.utils.checkpoint import checkpoint
random.seed(1)
# %%
class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
    def body(self, x):
        for layer in self.layers:
            if random.random() < 0.3:  #@ culprit
                continue
            x = x + F.gelu(layer(x))
        return x
    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False)  #@ origin
net = Stack()
opt = torch.optim.SGD(net.parameters(), 0.01)
# %%
for i in range(10):
    loss = net(torch.randn(4, 8)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
