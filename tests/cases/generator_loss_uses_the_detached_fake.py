# kind: missing-gradient
# silent: yes
# about: the batch detached for the discriminator is reused for the generator's loss
# %%
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader
torch.manual_seed(0)
np.random.seed(0)
real_dl = DataLoader(torch.randn(32, 2) * 0.3 + 1, batch_size=8, shuffle=True)
G = nn.Sequential(nn.Linear(3, 10), nn.LeakyReLU(0.2), nn.Linear(10, 2))
D = nn.Sequential(nn.Linear(2, 10), nn.LeakyReLU(0.2), nn.Linear(10, 1))
optG = torch.optim.Adam(G.parameters(), 2e-3, betas=(0.5, 0.999))
optD = torch.optim.Adam(D.parameters(), 2e-3, betas=(0.5, 0.999))
# %%
def adv(logit, is_real):
    return F.binary_cross_entropy_with_logits(logit, torch.full_like(logit, float(is_real)))

def gan_step(real):
    fake = G(torch.randn(len(real), 3)).detach()  #@ culprit
    optD.zero_grad()
    errD = adv(D(real), True) + adv(D(fake), False)
    errD.backward()
    optD.step()

    optG.zero_grad()
    errG = adv(D(fake), True)
    errG.backward()
    optG.step()
    return errD.item(), errG.item()
# %%
D_losses, G_losses = [], []
for epoch in range(2):
    for real in real_dl:
        d, g = gan_step(real)
        D_losses.append(d); G_losses.append(g)
