# kind: missing-gradient
# silent: yes
# about: rounding the latent gives the encoder only zero gradients
# %%
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader
torch.manual_seed(0)
np.random.seed(0)
patches = torch.rand(32, 16)
dl = DataLoader(patches, batch_size=8, shuffle=True)
# %%
class Codec(nn.Module):
    def __init__(self, levels=8):
        super().__init__()
        self.analysis = nn.Sequential(nn.Linear(16, 10), nn.GELU(), nn.Linear(10, 4))
        self.synthesis = nn.Sequential(nn.Linear(4, 10), nn.GELU(), nn.Linear(10, 16))
        self.levels = levels
    def quantise(self, y):
        y = torch.tanh(y) * self.levels
        q = torch.round(y)  #@ culprit
        return q / self.levels
    def forward(self, x):
        return self.synthesis(self.quantise(self.analysis(x)))
codec = Codec()
opt = torch.optim.Adam(codec.parameters(), 3e-3)
sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 3)
# %%
mse = []
for epoch in range(3):
    for x in dl:
        opt.zero_grad()
        d = F.mse_loss(codec(x), x)
        d.backward()
        opt.step()
        mse.append(d.item())
    sched.step()
print(mse[0], mse[-1])
