"""TensorBoard and Weights & Biases."""

from pathlib import Path
from typing import Any

from plait.config import Config
from plait.errors import UserError
from plait.train.metrics import Record
from plait.train.reporters.reporter import Reporter


class TensorBoard(Reporter):
    def __init__(self, output_dir: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(output_dir / "runs", purge_step=step + 1)

    def on_log(self, record: Record) -> None:
        for name, value in record.items():
            if name != "step" and value is not None:
                self._writer.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases(Reporter):
    def __init__(self, config: Config, settings: dict[str, Any], run_id: str) -> None:
        import wandb

        try:
            self._run = wandb.init(
                project=config.wandb_project,
                name=config.wandb_exp_name or Path(config.output_dir).resolve().name,
                dir=config.output_dir,
                config=settings,
                id=run_id,
                resume="allow",
            )
        except wandb.Error as error:
            raise UserError(f"--report_to wandb: {error}") from None
        # Its own step counter cannot go back, as a resumed run may.
        self._run.define_metric("*", step_metric="step")

    def on_log(self, record: Record) -> None:
        self._run.log({name: value for name, value in record.items() if value is not None})

    def close(self) -> None:
        self._run.finish()
