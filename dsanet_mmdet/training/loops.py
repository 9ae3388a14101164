"""mmengine's training loops, which can take a batch in parts, and skip batches without loading them."""

from bisect import bisect
from itertools import chain, pairwise, repeat
from typing import Any

from mmengine.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop
from torch import Tensor


@LOOPS.register_module()
class DSAEpochLoop(EpochBasedTrainLoop):
    """Takes each batch in `accumulation_steps` parts. The other arguments are those of `EpochBasedTrainLoop`."""

    def __init__(self, *args: Any, accumulation_steps: int = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.accumulation_steps = accumulation_steps

    def run_iter(self, idx: int, data_batch: Any) -> None:
        _run_iteration(self, idx, data_batch)


@LOOPS.register_module()
class DSAIterLoop(IterBasedTrainLoop):
    """Takes each batch in `accumulation_steps` parts. The other arguments are those of `IterBasedTrainLoop`."""

    def __init__(self, *args: Any, accumulation_steps: int = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.accumulation_steps = accumulation_steps

    def run(self) -> Any:
        # The sampler has skipped what a resumed run had done, and mmengine would load as many batches again.
        self.dataloader_iterator: Any = chain(repeat(None, self.iter), self.dataloader_iterator)
        return super().run()

    def run_iter(self, data_batch: Any) -> None:
        _run_iteration(self, self.iter, data_batch)


def _run_iteration(loop: DSAEpochLoop | DSAIterLoop, batch_index: int, data_batch: Any) -> None:
    runner = loop.runner
    runner.call_hook('before_train_iter', batch_idx=batch_index, data_batch=data_batch)
    outputs = step_with_accumulation(runner.model, loop.accumulation_steps, data_batch, runner.optim_wrapper)
    runner.call_hook('after_train_iter', batch_idx=batch_index, data_batch=data_batch, outputs=outputs)
    loop._iter += 1


def should_validate_after(runner: Any, iterations: int) -> bool:
    """Return whether the training loop of `runner` validates after a number of `iterations`."""
    loop = runner.train_loop
    by_epoch = isinstance(loop, EpochBasedTrainLoop)
    done, beyond = divmod(iterations, len(loop.dataloader) if by_epoch else 1)
    if runner.val_loop is None or not isinstance(loop, EpochBasedTrainLoop | IterBasedTrainLoop):
        return False
    interval = loop.dynamic_intervals[bisect(loop.dynamic_milestones, done + 1) - 1]
    is_due = not beyond and done % interval == 0
    return done + bool(beyond) >= max(loop.val_begin, 1) and (is_due or iterations >= loop.max_iters)


def step_with_accumulation(model: Any, parts: int, data: dict, optim_wrapper: Any) -> dict:
    """Run one training step of `model` on `data` in a number of `parts`, and return the mean losses.

    The schedule and the logs see one iteration.

    Each part normalises its own loss, as it would on a device of its own.
    """
    if parts == 1:
        return model.train_step(data, optim_wrapper=optim_wrapper)
    size = len(data['data_samples'])
    losses: dict[str, Tensor] = {}
    for start, end in pairwise(sorted({size * part // parts for part in range(parts + 1)})):
        optim_wrapper.batch_fraction, optim_wrapper.ends_batch = (end - start) / size, end == size
        part = {name: values[start:end] for name, values in data.items()}
        for name, loss in model.train_step(part, optim_wrapper=optim_wrapper).items():
            losses[name] = losses.get(name, 0) + loss.detach() * optim_wrapper.batch_fraction
    return losses
