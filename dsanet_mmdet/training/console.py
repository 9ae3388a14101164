"""Keeps mmengine's set-up messages in the log file, and off the terminal."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.logging import MMLogger

# mmengine warns of its own calls and classes and of each frozen weight, and repeats the run's name at every epoch.
NOISE = re.compile(
    r'"FileClient" will be|"HardDiskBackend" is the|in metric class Pickled|is skipped since its requires_grad'
    r'|^Exp name:|^Advance dataloader|^The dataset metainfo from the resumed|^load model from'
    r'|^load \S+ in model from|^Loads checkpoint by'
)


class ConsoleFilter(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self.setting_up = True

    def attach(self, logger: MMLogger) -> MMLogger:
        """Add this filter to the terminal handler of `logger`, and return `logger`."""
        logger.handlers[0].addFilter(self)
        return logger

    def filter(self, record: logging.LogRecord) -> bool:
        is_detail = self.setting_up and record.levelno < logging.WARNING
        return not is_detail and not NOISE.search(str(record.msg))

    @contextmanager
    def hide_details(self) -> Iterator[None]:
        """Within this context, the terminal shows only warnings and errors."""
        self.setting_up = True
        try:
            yield
        finally:
            self.setting_up = False
