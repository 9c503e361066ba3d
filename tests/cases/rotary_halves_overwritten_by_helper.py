# kind: modified-after-save
# about: learned rotary embedding overwrites the two halves that it has just read
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
# %%
def rotate(q, angle):
    a, b = q[..., 0::2], q[..., 1::2]
    c, s = angle.cos(), angle.sin()
    even, odd = a * c - b * s, a * s + b * c  #@ origin
    q[..., 0::2] = even  #@ culprit
    q[..., 1::2] = odd

class Attn(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk = nn.Linear(8, 8), nn.Linear(8, 8)
        self.freq = nn.Parameter(torch.rand(4))
    def forward(self, x):
        q, k = self.wq(x), self.wk(x)
        angle = torch.arange(x.shape[1])[:, None] * self.freq
        rotate(q, angle)
        rotate(k, angle)
        return (q @ k.mT).softmax(-1) @ x
net = Attn()
opt = torch.optim.Adam(net.parameters())
# %%
for i in range(3):
    x = torch.randn(2, 5, 8)
    loss = F.mse_loss(net(x), x.roll(1, 1))
    opt.zero_grad()
    loss.backward()
    opt.step()
