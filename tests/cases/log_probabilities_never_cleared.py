# kind: backward-twice
# about: REINFORCE never clears its lists of log-probs and rewards between episodes
# %%
import torch
import torch.nn as nn
torch.manual_seed(0)
# %%
class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        self.log_probs, self.rewards = [], []
    def act(self, s):
        d = torch.distributions.Categorical(logits=self.net(s))
        a = d.sample()
        self.log_probs.append(d.log_prob(a))  #@ origin
        return a.item()
policy = Policy()
opt = torch.optim.Adam(policy.parameters(), 1e-2)
# %%
def finish_episode():
    R = torch.tensor(policy.rewards).flip(0).cumsum(0).flip(0)
    loss = -(torch.stack(policy.log_probs) * (R - R.mean())).sum()
    opt.zero_grad()
    loss.backward()  #@ culprit
    opt.step()
# %%
for episode in range(4):
    for t in range(6):
        s = torch.randn(4)
        policy.rewards.append(float(policy.act(s) == (s[0] > 0)))
    finish_episode()
