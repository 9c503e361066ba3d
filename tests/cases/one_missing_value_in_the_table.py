# kind: nan-gradient
# about: row 37 of the data holds a NaN; no op of the graph made it, so no line is blamed
# check: model.weight
# silent: yes
# %%
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
table = torch.rand(64, 4)
table[37, 2] = float("nan")
# %%
for rows in table.split(8):
    loss = model(rows).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
