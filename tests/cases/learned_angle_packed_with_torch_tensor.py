# kind: missing-gradient
# silent: yes
# about: the affine matrix is rebuilt with torch.tensor, so the learned angle gets nothing
# %%
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
np.random.seed(0)
import warnings; warnings.simplefilter("ignore")
imgs, lab = torch.randn(16, 1, 6, 6), torch.randint(0, 2, (16,))
dl = DataLoader(TensorDataset(imgs, lab), batch_size=8)
# %%
class Deskew(nn.Module):
    def __init__(self):
        super().__init__()
        self.angle = nn.Parameter(torch.tensor(0.1))
    def forward(self, x):
        c, s = torch.cos(self.angle), torch.sin(self.angle)
        theta = torch.tensor([[c, -s, 0.], [s, c, 0.]])  #@ culprit
        grid = F.affine_grid(theta.expand(len(x), 2, 3), x.shape, align_corners=False)
        return F.grid_sample(x, grid, align_corners=False)

model = nn.Sequential(Deskew(), nn.Flatten(), nn.Linear(36, 2))
def train(model, n):
    opt = torch.optim.Adam(model.parameters(), 1e-2)
    angles = []
    for _ in range(n):
        for x, y in dl:
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            opt.step()
        angles.append(model[0].angle.item())
    return angles
# %%
print(train(model, 3))
