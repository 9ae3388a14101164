"""`--minutes`: a training loop whose schedule follows the clock."""

import math
import time
import warnings
from typing import Any

from mmengine.dist import broadcast_object_list
from mmengine.optim import ConstantParamScheduler, LinearParamScheduler
from mmengine.registry import LOOPS

from dsanet_mmdet.config.schedule import MAX_WARMUP_FRACTION
from dsanet_mmdet.config.stages import STAGE_SETTINGS
from dsanet_mmdet.training.loops import DSAEpochLoop

SCHEDULE_STEPS = 2000  # The schedule is written for this many, whatever the number of iterations turns out to be.
VALIDATION_COST = 0.5  # Of an image, against training on it
MAX_RESERVED_FRACTION = 0.25  # Of the budget, for the last validation
COUNTS_FROM_END = 'num_last_epochs'
# Their owners compare these with the epoch.
TIMED_STAGES = ('switch_epoch', 'initial_epoch', 'val_begin', COUNTS_FROM_END)


@LOOPS.register_module()
class DSATimedLoop(DSAEpochLoop):
    """Ends after `minutes`, within an epoch if necessary, and at the end of a schedule for `schedule_epochs`."""

    def __init__(self, *args: Any, minutes: float, schedule_epochs: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.budget, self.progress = 60 * minutes, 0.0
        self.stretch = SCHEDULE_STEPS / len(self.dataloader) / schedule_epochs
        self._max_iters = SCHEDULE_STEPS
        self.stages = [
            (owner, name, 1 - value / self.max_epochs if name == COUNTS_FROM_END else value / self.max_epochs)
            for owner in (self, *self.runner.hooks, *self.runner.model.modules())
            for name, value in vars(owner).items()
            if name in TIMED_STAGES and isinstance(value, int) and value > STAGE_SETTINGS[name]
        ]

    def run(self) -> Any:
        elapsed, budget, progress = self.runner.message_hub.get_info('clock', (0.0, self.budget, 0.0))
        self.started = time.monotonic() - elapsed
        self.progress = progress if budget == self.budget else elapsed / self.budget
        self._max_iters = self.iter if self.progress >= 1 else self.iter + SCHEDULE_STEPS
        self._max_epochs = self.epoch + (self.progress < 1)
        return super().run()

    def run_epoch(self) -> None:
        self._switch_stages()
        self.runner.call_hook('before_train_epoch')
        self.runner.model.train()
        for idx, data_batch in enumerate(self.dataloader):
            self._update_progress()
            self.run_iter(idx, data_batch)
            if self.progress >= 1:
                break
        self.runner.call_hook('after_train_epoch')
        self._epoch += 1
        self._switch_stages()

    def _switch_stages(self) -> None:
        """Begin each stage with the epoch in which the clock is expected to reach its share of the run."""
        progress_after_epoch = self.progress * (self.epoch + 1) / max(self.epoch, 1)
        for owner, name, start_progress in self.stages:
            threshold = -math.inf if progress_after_epoch > start_progress else math.inf
            setattr(owner, name, -threshold if name == COUNTS_FROM_END else threshold)

    def _update_progress(self) -> None:
        elapsed, val = time.monotonic() - self.started, self.runner.val_loop
        val_ratio = len(val.dataloader.dataset) / len(self.dataloader.dataset) if val else 0
        reserved = VALIDATION_COST * val_ratio * len(self.dataloader) * elapsed / max(self.iter, 1)
        clock = [
            elapsed,
            max(elapsed / (self.budget - min(reserved, MAX_RESERVED_FRACTION * self.budget)), self.progress),
        ]
        broadcast_object_list(clock)  # Every device must stop at the same step.
        self.progress = clock[1]
        self.runner.message_hub.update_info('clock', (clock[0], self.budget, self.progress))

        # mmengine's hooks work out the time left, and which step is the last, from these two.
        is_last = self.progress >= 1
        self._max_iters = (
            self.iter + 1 if is_last else max(math.ceil(self.iter / max(self.progress, 1e-9)), self.iter + 2)
        )
        self._max_epochs = self.epoch + 1 if is_last else max(self._max_iters // len(self.dataloader), self.epoch + 2)
        with warnings.catch_warnings():
            warnings.simplefilter('ignore', UserWarning)  # The schedulers expect optimizer steps in between.
            self._step_schedulers()

    def _step_schedulers(self) -> None:
        for scheduler in self.runner.param_schedulers or ():
            target_step = self.progress * SCHEDULE_STEPS
            if _is_warmup(scheduler):  # Warm-up stabilises the optimizer, so it counts real steps if time allows.
                target_step = max(self.iter, scheduler.end * self.progress / MAX_WARMUP_FRACTION)
            while scheduler._global_step + 1 <= min(target_step, SCHEDULE_STEPS - 1):
                scheduler.step()


def _is_warmup(scheduler: Any) -> bool:
    is_early = scheduler.begin == 0 and scheduler.end <= MAX_WARMUP_FRACTION * SCHEDULE_STEPS
    return is_early and isinstance(scheduler, LinearParamScheduler | ConstantParamScheduler)
