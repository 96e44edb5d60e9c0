"""The real Hugging Face `Trainer` and Lightning, on tiny models."""

import copy
import re
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import embank
from embank.torch import convert
from tests.client.torch.conversion.towers import LR, Towers, assert_same, batches, loss_of
from tests.harness.needs import REPOSITORY

transformers = pytest.importorskip("transformers")
lightning = pytest.importorskip("lightning")

ADAGRAD = embank.optim.Adagrad(lr=LR)
WITHOUT_EMBANK = """
import sys
sys.modules["embank"] = None
import torch, transformers
model = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1])
torch.save(model(torch.arange(24).view(4, 6)).logits.detach(), sys.argv[2])
"""


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=50,
        num_hidden_layers=1,
        max_position_embeddings=8,
        initializer_range=0.5,
        **sizes,
    )
    return transformers.BertForSequenceClassification(config)


def hugging_face_run(model, folder, resume=None):
    ids = torch.randint(50, (64, 6), generator=torch.Generator().manual_seed(1))
    arguments = transformers.TrainingArguments(
        str(folder),
        optim="adagrad",
        learning_rate=LR,
        max_steps=8,
        warmup_steps=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        max_grad_norm=0.5,
        save_steps=4,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    data = [{"input_ids": line, "labels": int(line[1] % 2)} for line in ids]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=resume)
    return [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line]


def test_the_hugging_face_trainer_trains_saves_and_resumes(client, tmp_path):
    plain, model = bert(), convert(bert(), client, optimizer=ADAGRAD)
    assert len(client.tables()) == 3
    expected = hugging_face_run(plain, tmp_path / "plain")
    assert_close(hugging_face_run(model, tmp_path / "run"), expected, rtol=1e-3, atol=0)
    # Adagrad turns the rounding noise in a gradient of zero, as the keys' bias has, into steps.
    assert_same(model.bert.embeddings, plain.bert.embeddings, rtol=0, atol=1e-4)
    assert_close(model.classifier.weight, plain.classifier.weight, rtol=0, atol=1e-4)

    resumed = convert(bert(), client, optimizer=ADAGRAD, name="resumed")
    hugging_face_run(resumed, tmp_path / "resumed", str(tmp_path / "run" / "checkpoint-4"))
    assert_same(resumed, model, rtol=0, atol=0)

    model.eval().save_pretrained(tmp_path / "saved")
    command = [sys.executable, "-c", WITHOUT_EMBANK, tmp_path / "saved", tmp_path / "logits.pt"]
    subprocess.run(command, check=True, cwd=tmp_path)
    logits = model(torch.arange(24).view(4, 6)).logits
    assert_close(torch.load(tmp_path / "logits.pt", weights_only=True), logits, rtol=0, atol=0)


def test_a_language_model_with_tied_weights_is_refused(client):
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_head=2, n_layer=1, n_positions=8)
    with pytest.raises(embank.InvalidArgument, match=r"lm_head.weight.*tie_word_embeddings"):
        convert(transformers.GPT2LMHeadModel(config), client, optimizer=ADAGRAD)


class Lit(lightning.LightningModule):
    def __init__(self, towers):
        super().__init__()
        self.towers = copy.deepcopy(towers)

    def training_step(self, ids):
        return loss_of(self.towers, ids)

    def configure_optimizers(self):
        optimizer = torch.optim.Adagrad(self.parameters(), lr=LR)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def lightning_run(model, folder, epochs, resume=None, clip="norm"):
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.05,
        gradient_clip_algorithm=clip,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(batches(), batch_size=None), ckpt_path=resume)
    return trainer.checkpoint_callback.best_model_path


@pytest.mark.parametrize("clip", ["norm", "value"])
def test_lightning_trains_saves_and_resumes(clip, client, tmp_path):
    torch.manual_seed(0)
    towers = Towers()
    plain = Lit(towers)
    lightning_run(plain, tmp_path / "plain", 4, clip=clip)
    first = convert(Lit(towers), client, optimizer=ADAGRAD)
    checkpoint = lightning_run(first, tmp_path / "first", 2, clip=clip)
    assert_same(Lit.load_from_checkpoint(checkpoint, towers=Towers()), first)
    resumed = convert(Lit(Towers()), client, optimizer=ADAGRAD, if_exists="overwrite")
    lightning_run(resumed, tmp_path / "resumed", 4, checkpoint, clip)
    assert_same(resumed, plain)


@pytest.mark.filterwarnings("ignore")
def test_the_manuals_examples_run(client, tmp_path, monkeypatch):
    pytest.importorskip("torchrec")
    monkeypatch.chdir(tmp_path)
    page = (REPOSITORY / "docs" / "migrating.md").read_text()
    names = {"embank": embank, "client": client, "torch": torch, "nn": torch.nn}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(compile(example, "migrating.md", "exec"), names)
    trained = ("model/0", "bert/bert.embeddings.word_embeddings", "lit/model.0")
    for table in map(client.table, trained):
        assert any(slot.any() for slot in table.state(range(100)).values())
