"""Real trainers: healthy training is quiet and unchanged, and a planted fault is found at the user's line."""

import pytest
from programs import assert_explained, assert_quiet, run

from gradscope.capture.options import TraceOptions

pytestmark = pytest.mark.filterwarnings("ignore")

LIGHTNING = """
    import lightning as L
    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = {automatic}
            self.cell, self.head, self.state = nn.GRUCell(4, 4), mlp(), None
        def training_step(self, batch, index):
            state = self.cell(batch, self.state)
            self.state = state{detach}  # cause
            loss = self.head(state).square().mean()
            print(loss.item())
            if self.automatic_optimization:
                return loss
            self.optimizers().zero_grad(); self.manual_backward(loss); self.optimizers().step()
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())
    L.Trainer(
        max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False, accumulate_grad_batches=1 + {automatic},
    ).fit(Model(), torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=4))
"""
TRAINER = """
    import peft, transformers
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    if {lora}:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True))
    class Trainer(transformers.Trainer):
        seen = 0
        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, **options)
            self.seen = self.seen + loss{item}  # cause
            return loss
    arguments = transformers.TrainingArguments(
        {folder!r}, max_steps=6, per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True,
        gradient_checkpointing=True, save_strategy="no", logging_strategy="no", report_to="none", disable_tqdm=True,
    )
    rows = [{{"input_ids": row, "labels": row}} for row in torch.randint(20, (24, 8))]
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    print("total", float(trainer.seen))
"""
ACCELERATE = """
    import accelerate
    accelerate.state.AcceleratorState._reset_state(True); accelerate.state.GradientState._reset_state()
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3), mlp()
    model, opt = accelerator.prepare(model, sgd(model))
    for _ in range(12):
        with accelerator.accumulate(model):
            {early}  # cause
            accelerator.backward(model(x).square().sum())
            opt.step()
            {late}
    print(model[0].bias.tolist())
"""


def assert_healthy(body):
    result = run(body)
    assert_quiet(result)
    assert result.output.splitlines()[-1] == run(body, traced=False).output.splitlines()[-1]
    return result


@pytest.mark.parametrize("automatic", [True, False])
def test_lightning(automatic):
    pytest.importorskip("lightning")
    assert assert_healthy(LIGHTNING.format(automatic=automatic, detach=".detach()")).report.iterations == 12
    assert_explained(run(LIGHTNING.format(automatic=automatic, detach="")), "stale-graph", "self.state")


@pytest.mark.parametrize("lora", [True, False])
def test_transformers_trainer(lora, tmp_path):
    pytest.importorskip("peft")
    assert_healthy(TRAINER.format(lora=lora, folder=str(tmp_path), item=".item()"))
    assert_explained(run(TRAINER.format(lora=lora, folder=str(tmp_path), item="")), "graph-growth", "seen")


def test_accelerate():
    pytest.importorskip("accelerate")
    assert_healthy(ACCELERATE.format(early="pass", late="opt.zero_grad()"))
    assert_explained(run(ACCELERATE.format(early="opt.zero_grad()", late="pass")), "grad-lifecycle", "opt")


def test_an_included_package_counts_as_the_users():
    pytest.importorskip("transformers")
    body = """
        from transformers.activations import NewGELUActivation
        h = mlp()(x)
        out = NewGELUActivation()(h)
        h += 1
        out.sum().backward()
    """
    assert run(body).alarms[0].sites[0].file.startswith("<program")
    assert run(body, options=TraceOptions(include=("transformers",))).alarms[0].sites[0].file.endswith("activations.py")
