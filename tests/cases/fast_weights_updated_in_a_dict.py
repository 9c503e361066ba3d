# kind: leaf-write
# about: MAML inner loop updates a dict of the model's own parameters with -=
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
from torch.func import functional_call
# %%
net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
meta_opt = torch.optim.Adam(net.parameters(), 1e-3)
def task():
    amp = torch.rand(1) * 4 + 1
    x = torch.rand(20, 1) * 6 - 3
    return x[:10], amp * x[:10].sin(), x[10:], amp * x[10:].sin()
# %%
def adapt(xs, ys, lr=0.01):
    fast = dict(net.named_parameters())
    loss = F.mse_loss(functional_call(net, fast, xs), ys)
    grads = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
    for name, g in zip(fast, grads):
        fast[name] -= lr * g  #@ culprit
    return fast
# %%
for it in range(3):
    meta_loss = 0
    for _ in range(4):
        xs, ys, xq, yq = task()
        meta_loss += F.mse_loss(functional_call(net, adapt(xs, ys), xq), yq)
    meta_opt.zero_grad()
    meta_loss.backward()
    meta_opt.step()
