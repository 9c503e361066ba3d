# kind: bad-custom-backward
# about: learned-step quantiser forgets the gradient slot of its bits argument, which is in the middle
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
# %%
class LSQ(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w, bits, step):
        q = 2 ** (bits - 1) - 1
        v = (w / step).clamp(-q, q)
        ctx.save_for_backward(v)
        return v.round() * step
    @staticmethod
    def backward(ctx, g):
        (v,) = ctx.saved_tensors
        grad_step = (g * (v.round() - v)).sum()
        return g, grad_step  #@ culprit

class QLinear(nn.Linear):
    def __init__(self, i, o):
        super().__init__(i, o)
        self.step = nn.Parameter(torch.tensor(0.05))
    def forward(self, x):
        return F.linear(x, LSQ.apply(self.weight, 4, self.step), self.bias)  #@ origin
# %%
net = nn.Sequential(QLinear(5, 8), nn.ReLU(), QLinear(8, 1))
opt = torch.optim.SGD(net.parameters(), 0.01)
for i in range(3):
    loss = net(torch.randn(4, 5)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
