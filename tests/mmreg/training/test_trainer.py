import pytest
import torch

from mmreg.config.settings import Settings
from mmreg.solver.resolve import resolve_settings
from mmreg.training.config import TrainingConfig, resolve_training_config
from mmreg.training.data import TrainingData, make_example
from mmreg.training.trainer import Trainer

PEAK_RATE = 0.01


def make_trainer(preset=None):
    images = torch.rand(2, 12, 12, generator=torch.Generator().manual_seed(0))
    examples = [make_example(images, None, (4.0, 4.0))]
    config = TrainingConfig(updates=200, batch=1, learning_rate=PEAK_RATE, filters=0.1, voxel=4.0, crop=40.0)
    return Trainer(
        TrainingData(examples, examples, 0, (1, 1)),
        2,
        resolve_training_config(config, 2, preset),
        resolve_settings(Settings(method="unet", preset=preset), 2, read_stored=False),
        torch.device("cpu"),
    )


def get_learning_rates(trainer):
    return [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers]


def test_learning_rate_warms_up_from_first_update():
    trainer = make_trainer()
    for update in 1, 2, 3:
        assert get_learning_rates(trainer) == pytest.approx([PEAK_RATE * update / 50] * 2)
        trainer.run_update()


@pytest.mark.parametrize(("update_count", "factor"), [(24, 0.5), (55, 1), (130, 0.5), (199, 1 / 140)])
def test_restored_trainer_continues_learning_rate_schedule(update_count, factor):
    trainer = make_trainer()
    trainer.restore_state(trainer.get_state(), update_count)
    assert get_learning_rates(trainer) == pytest.approx([PEAK_RATE * factor] * 2)


def test_preset_has_constant_learning_rate():
    trainer = make_trainer("thesis")
    for _ in range(2):
        assert get_learning_rates(trainer) == [PEAK_RATE]
        trainer.run_update()
