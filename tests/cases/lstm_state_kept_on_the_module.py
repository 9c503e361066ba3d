# kind: backward-twice
# about: stateful LSTM keeps its (h, c) on the module across batches
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
# %%
class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out, self.state = nn.LSTM(1, 8), nn.Linear(8, 1), None
    def forward(self, x):
        h, self.state = self.rnn(x, self.state)  #@ origin
        return self.out(h)
# %%
lm = LM()
opt = torch.optim.Adam(lm.parameters())
series = torch.linspace(0, 20, 61).sin().view(-1, 1, 1)
# %%
for i in range(0, 60, 10):
    loss = F.mse_loss(lm(series[i:i + 10]), series[i + 1:i + 11])
    opt.zero_grad()
    loss.backward()  #@ culprit
    opt.step()
