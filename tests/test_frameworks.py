"""Lightning and the Hugging Face Trainer, with their checkpoints, loggers and progress bars on."""

import pytest

from .kernel import line_of
from .test_replay_guard import files_in

pytestmark = pytest.mark.frameworks

NET = """
    import time
    def predict(net, x, late):
        time.sleep(PAUSE)
        out = net(x).sigmoid()
        if late:
            out *= 2
        return out.sum()
    """
LIGHTNING = (
    """
    import lightning as L
    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(3, 3)
        def training_step(self, batch, index):
            loss = predict(self.net, batch, self.current_epoch == 1 and index == 3)
            self.log("loss", loss, prog_bar=True, on_epoch=True)
            return loss
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())
    loader = torch.utils.data.DataLoader(torch.ones(8, 3), batch_size=2)
    """,
    "L.Trainer(max_epochs=2, accelerator='cpu').fit(Model(), loader)",
)
HUGGING_FACE = (
    """
    from transformers import Trainer, TrainingArguments
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(3, 3)
        def forward(self, x):
            return {"loss": predict(self.net, x, trainer.state.global_step == 7)}
    arguments = TrainingArguments("out", per_device_train_batch_size=2, save_steps=2, use_cpu=True, report_to=[])
    """,
    "trainer = Trainer(Model(), arguments, train_dataset=[{'x': torch.ones(3)}] * 8)\ntrainer.train()",
)


@pytest.mark.parametrize("pause", [0, 0.2], ids=["early", "late"])
@pytest.mark.parametrize(
    ("setup", "fit"), [LIGHTNING, HUGGING_FACE], ids=["lightning", "transformers"]
)
def test_the_culprit_is_the_users_line(kernel, tmp_path, setup, fit, pause):
    kernel.ok(NET.replace("PAUSE", str(pause)))
    kernel.ok(setup)
    kernel.ok("%config AutogradCheck.auto_replay = False")
    kernel.fail(fit)
    before = files_in(tmp_path)
    reply = kernel.ok("%autograd_replay")
    report = kernel.report()
    culprit = report["findings"][0]["culprit"]
    assert line_of(culprit) == "out *= 2", reply.text
    assert (
        any(frame["library"] for frame in culprit["frames"]) and "site-packages" not in reply.text
    )
    assert "one " in report["replay"]["reason"]
    assert pause or report["findings"][0]["fixes"][0]["grade"] != "untried", reply.text
    assert before and files_in(tmp_path) == before and not reply.printed
