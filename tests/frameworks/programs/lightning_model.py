import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Noting(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), [], []

    def training_step(self, batch, number):
        batch = batch[-1] if isinstance(batch, list) else batch
        self.trained.append(batch["id"].tolist())
        return self.layer(batch["id"].float().reshape(-1, 1)).mean()

    def validation_step(self, batch, number):
        self.validated.append(batch["id"].tolist())

    def configure_model(self):
        """ModelParallelStrategy insists on it."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def saving(folder, **options):
    return [ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)]


def fit(*loaders, resume=None, callbacks=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=3, callbacks=callbacks, enable_checkpointing=bool(callbacks), **quiet, **options
    )
    trainer.fit(model := Noting(), *loaders, ckpt_path=resume)
    return model
