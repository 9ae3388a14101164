"""Reads and writes video."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from dsanet_mmdet.data.images import UnreadableImageError

DEFAULT_FRAME_RATE = 25
DURATION_TOLERANCE_FRAMES = 2  # A header's duration is rounded, and may count the last frame or not.


class VideoReader:
    def __init__(self, path: Path) -> None:
        self.path = path

    def count_frames(self) -> int:
        """Return the number of frames that the header declares, for a progress bar."""
        try:
            with self._open() as container:
                return max(container.streams.video[0].frames, 1)
        except (av.FFmpegError, IndexError):
            return 1

    def __iter__(self) -> Iterator[tuple[np.ndarray, float]]:
        """Yield each readable frame as upright BGR (H, W, 3), with its time in seconds. Damage is raised at the end."""
        count, end, gap, damaged_at = 0, 0.0, 0.0, list[int]()
        try:
            with self._open() as container:
                stream = container.streams.video[0]
                for frame in _decode_frames(container, stream):
                    if frame is None or frame.is_corrupt:
                        damaged_at.append(count)
                    if frame is not None:
                        seconds = count / DEFAULT_FRAME_RATE if frame.time is None else frame.time
                        upright = np.rot90(frame.to_ndarray(format='bgr24'), frame.rotation // 90)
                        yield np.ascontiguousarray(upright), seconds
                        duration = float((frame.duration or 0) * stream.time_base)
                        count, gap, end = count + 1, max(duration, seconds - end), seconds + duration
                if end + DURATION_TOLERANCE_FRAMES * max(gap, 1 / DEFAULT_FRAME_RATE) < _get_declared_duration(
                    container, stream
                ):
                    damaged_at.append(count)
        except (av.FFmpegError, IndexError):
            damaged_at.append(count)
        if damaged_at or not count:
            raise UnreadableImageError(
                f'{self.path} is damaged or cut short at frame {min(damaged_at, default=0)}. Frames read: {count:,}'
            )

    def _open(self) -> Any:
        # Whatever its name and content say, it is one local file.
        return av.open(f'file:{self.path.absolute()}', options={'protocol_whitelist': 'file'})


class VideoWriter:
    """H.264 in MP4, which browsers play. Each frame keeps its time."""

    def __init__(self, path: Path, size: tuple[int, int]) -> None:
        self.path, self.last = path, -1
        self.container: Any = av.open(f'file:{path.absolute()}', 'w', 'mp4', options={'movflags': 'faststart'})
        self.stream = self.container.add_stream(
            'libx264', DEFAULT_FRAME_RATE, {'preset': 'veryfast'}, time_base=Fraction(1, 1000)
        )
        self.stream.cctx.width, self.stream.cctx.height = (side + side % 2 for side in size)

    def add(self, rgb: np.ndarray, seconds: float) -> None:
        """Encode the frame `rgb` (H, W, 3) at the time `seconds`."""
        frame = av.VideoFrame.from_ndarray(rgb, format='rgb24')
        frame.pts = self.last = max(round(1000 * seconds), self.last + 1)
        frame.time_base = Fraction(1, 1000)
        self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        self.container.mux(self.stream.encode())
        self.container.close()


def _decode_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Yield the frames of `stream`, and None wherever frames are lost."""
    unread = len(stream.index_entries)
    for packet in container.demux(stream):
        unread -= packet.size > 0
        try:
            yield from [None] * packet.is_corrupt + packet.decode()
        except av.FFmpegError:
            yield None
    if unread > 0:
        yield None


def _get_declared_duration(container: Any, stream: Any) -> float:
    """Return the duration of `stream` in seconds, or 0. That of `container` counts only if it has no audio."""
    if stream.duration:
        return float(((stream.start_time or 0) + stream.duration) * stream.time_base)
    if clock := stream.metadata.get('DURATION'):  # Matroska's
        return sum(float(part) * 60**power for power, part in enumerate(reversed(clock.split(':'))))
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
