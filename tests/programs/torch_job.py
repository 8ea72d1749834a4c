"""One of two torch processes, with no Keras: `python -m tests.programs.torch_job FILES DIRECTORY`.

It prints the ids that it has trained on: in a plain DDP loop, and under Lightning before and after a crash.
"""

import contextlib
import json
import os
import sys

import lightning
import torch

from keras_dsops import parsed_tfrecords

files, directory = sys.argv[1:]
rank, report = int(os.environ["RANK"]), {}
torch.distributed.init_process_group("gloo")


def loader():
    return parsed_tfrecords(files, label="y", batch_size=8, seed=0, format="numpy")


model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer, own, report["plain"] = torch.optim.SGD(model.parameters(), 1e-3), loader().for_rank(rank, 2).to("cpu"), []
for _ in range(2):
    for x, y in own:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x["x"])[:, 0], y).backward()
        optimizer.step()
        report["plain"].append(x["id"].tolist())
report["weights"] = model.module.weight.tolist()
try:
    iter(loader())
except ValueError as error:
    report["unshared"] = str(error)


class Crash(Exception):
    pass


class Module(lightning.LightningModule):
    def __init__(self, crash_at=None):
        super().__init__()
        self.linear, self.crash_at = torch.nn.Linear(2, 1), crash_at

    def train_dataloader(self):
        return loader().for_rank(self.global_rank, self.trainer.world_size).to(self.device)

    def training_step(self, batch, _):
        if self.global_step == self.crash_at:
            raise Crash
        x, y = batch
        report.setdefault("lightning", []).append(x["id"].tolist())
        return torch.nn.functional.mse_loss(self.linear(x["x"])[:, 0], y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


checkpoint = None
# In an epoch, before its last batch, in the next, and at the end of two, with each kind of checkpoint.
for crash_at, every in ((3, 1), (5, 1), (8, 1), (12, None), (18, 1), (None, 1)):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        directory, "last", every_n_train_steps=every, enable_version_counter=False
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=4, callbacks=[saver], **quiet)
    with contextlib.suppress(Crash):
        trainer.fit(Module(crash_at), ckpt_path=checkpoint)
    checkpoint = os.path.join(directory, "last.ckpt")
print(json.dumps(report | {"frameworks": sorted({"keras", "tensorflow"} & sys.modules.keys())}))
