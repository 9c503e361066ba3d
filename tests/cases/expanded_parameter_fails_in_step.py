# kind: memory-overlap
# about: a parameter is made from an expanded row, and the optimizer cannot update it
# check: m.slots
# %%
import torch
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
class Slots(nn.Module):
    def __init__(self, n):
        super().__init__()
        mu = torch.randn(1, 4).expand(n, -1)  #@ origin
        self.slots = nn.Parameter(mu)
    def forward(self, x):
        return (x @ self.slots.T).logsumexp(-1).mean()
# %%
m = Slots(3)
opt = torch.optim.Adam(m.parameters(), 0.01)
# %%
for x in DataLoader(torch.randn(8, 4), batch_size=4):
    opt.zero_grad()
    m(x).backward()
    opt.step()  #@ culprit
