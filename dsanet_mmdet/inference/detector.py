"""Detections from a checkpoint alone."""

import math
import os
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from dsanet_mmdet.data.geometry import compute_zooms
from dsanet_mmdet.data.images import UnreadableImageError, convert_to_bgr
from dsanet_mmdet.data.preprocessing import Size, Tile, find_resize_step
from dsanet_mmdet.data.tiling import Boxes, Tiling
from dsanet_mmdet.errors import ResultWarning, UserError
from dsanet_mmdet.inference.detections import Detections
from dsanet_mmdet.inference.onnx_model import OnnxModel, is_onnx
from dsanet_mmdet.inference.predictor import Predictor
from dsanet_mmdet.inference.sources import Frame, ImageLike, convert_to_pixels, find_sources, iter_frames
from dsanet_mmdet.inference.torch_model import TorchModel

DEFAULT_DETECTION_LIMIT = 1000  # Only the detections above the threshold cost time.


class Prepared(NamedTuple):
    bgr: np.ndarray  # (H, W, 3), in 8 bits
    samples: Iterable[dict]  # One for each tile, made only when it is needed
    tiling: Tiling | None = None


class Detector:
    """A trained detector on the fast path. Call it with an image, or a list of them.

    Args:
        checkpoint: A checkpoint, ours or stock; a run directory, for its best epoch; a shared directory or
            `hf://OWNER/REPO`; a name from mmdet's model zoo; or an ONNX file of ours. No code in it is run.
        score_thr: For all classes. By default each has the one with the best F1 on the run's validation set.
        precision: 'auto', 'bf16', 'fp16' or 'fp32'.
        device: By default the GPU, if there is one.
        batch_size: Only images of one shape share a batch, so that none changes another's result.
        image_size: Each image or tile is resized to fit within this. By default as in training.
        tile: The width and height of the tiles into which images are cut, in their own pixels, or 'off'.
        max_detections: For each image. By default everything above the threshold is returned.
        config: That of a stock checkpoint which does not hold it as plain data.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike,
        score_thr: float | None = None,
        precision: str = 'auto',
        device: str | None = None,
        batch_size: int | None = None,
        image_size: Size | None = None,
        tile: Tile | None = None,
        max_detections: int | None = None,
        config: str | os.PathLike | None = None,
    ) -> None:
        if score_thr is not None and not 0 <= score_thr <= 1:
            raise UserError(f'The score threshold must be between 0 and 1, got {score_thr}.')
        self.predictor: Predictor
        if is_onnx(checkpoint):
            self.predictor = OnnxModel(str(checkpoint), image_size, tile, device)
        else:
            self.predictor = TorchModel(str(checkpoint), image_size, tile, str(config) if config else None)
        metadata = self.predictor.metadata
        self.checkpoint, self.classes, self.category_ids = metadata.source, metadata.classes, metadata.category_ids
        self._score_thr = metadata.thresholds.overall if score_thr is None else score_thr
        self.class_thresholds = (
            list(metadata.thresholds.by_class) if score_thr is None else [score_thr] * len(self.classes)
        )
        if isinstance(self.predictor, TorchModel):
            self.predictor.start(
                min(self.class_thresholds), max_detections or DEFAULT_DETECTION_LIMIT, precision, device
            )
            self.model = self.predictor.model
        self._preprocessing, self._resize, self._limit = (
            metadata.preprocessing,
            find_resize_step(metadata.steps),
            max_detections,
        )
        self._warned_of: set[str] = set()
        self.batch_size = batch_size or (1 if self.predictor.device == 'cpu' else 8)

    @property
    def score_thr(self) -> float:
        """The overall threshold, which also applies to classes without one of their own in `class_thresholds`."""
        return self._score_thr

    @overload
    def __call__(self, images: ImageLike, *, bgr: bool = False) -> Detections: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, images: Iterable[ImageLike], *, bgr: bool = False) -> list[Detections]: ...
    def __call__(self, images: Any, *, bgr: bool = False) -> Detections | list[Detections]:
        """Detect objects in `images`: paths, file bytes, PIL images, or uint8 or uint16 arrays (H, W, 3) or (H, W).

        Arrays are RGB, as from Pillow. Pass `bgr=True` for those from OpenCV.
        """
        if isinstance(images, ImageLike):
            return self([images], bgr=bgr)[0]
        prepared = (self.prepare(convert_to_pixels(image, bgr)) for image in images)
        return [result for chunk in batched(prepared, 4 * self.batch_size) for result in self.detect_prepared(chunk)]

    def stream(self, inputs: str | os.PathLike | Iterable[str | os.PathLike]) -> Iterator[Detections]:
        """Yield a result, with its source and image, for each image or frame of the files and directories `inputs`."""
        paths = [Path(inputs)] if isinstance(inputs, str | os.PathLike) else list(map(Path, inputs))
        for _, outcome in self.detect_frames(chain.from_iterable(map(iter_frames, find_sources(paths)))):
            if isinstance(outcome, UnreadableImageError):
                raise outcome
            yield outcome[1]

    def detect_frames(
        self, all_frames: Iterable[Frame]
    ) -> Iterator[tuple[Frame, tuple[np.ndarray, Detections] | UnreadableImageError]]:
        """Yield each of `all_frames` in order, with its pixels and detections or its error. Threads decode ahead."""

        def load_frame(frame: Frame) -> tuple[np.ndarray, Prepared] | UnreadableImageError:
            try:
                pixels = frame.read()
            except UnreadableImageError as error:
                return error
            return pixels, self.prepare(pixels)

        window, remaining = 2 * self.batch_size, iter(all_frames)
        with ThreadPoolExecutor(min(window, 8)) as pool:
            queue: deque[tuple[Frame, Future]] = deque()
            while True:
                queue.extend(
                    (frame, pool.submit(load_frame, frame)) for frame in islice(remaining, 2 * window - len(queue))
                )
                if not queue:
                    return
                jobs = [queue.popleft() for _ in range(min(window, len(queue)))]
                loaded = [(frame, job.result()) for frame, job in jobs]
                detections = iter(self.detect_prepared([item[1] for _, item in loaded if isinstance(item, tuple)]))
                for frame, item in loaded:
                    if isinstance(item, tuple):
                        origin: dict = dict(source=str(frame.source.path), frame=frame.number)
                        item = item[0], replace(next(detections), image=item[1].bgr[..., ::-1], **origin)
                    yield frame, item

    def prepare(self, pixels: np.ndarray) -> Prepared:
        """Return the model's input for `pixels`, a result of `read_pixels`. This method is thread-safe."""
        size, (tile, largest) = pixels.shape[1::-1], (self._preprocessing.tile, self._preprocessing.largest_object)
        self._warn_once('depth', self._preprocessing.check_pixel_range(pixels))
        bgr, step = convert_to_bgr(pixels, self._preprocessing.pixel_range), self._resize
        zoom = float(compute_zooms(step['scale'], np.array(size), step.get('zoom_range'))) if step else 1.0
        self._warn_once('size', self._preprocessing.check_downscaling(size, zoom))
        tiling = Tiling(size, [side / zoom for side in tile], largest and largest / zoom) if tile else None
        if tiling is None or len(tiling.cells) == 1:
            return Prepared(bgr, [self.predictor.preprocess(bgr)])
        return Prepared(bgr, (self.predictor.preprocess(bgr[window], zoom) for window in tiling.list_windows()), tiling)

    def detect_prepared(self, images: Sequence[Prepared]) -> list[Detections]:
        """Return the detections in each of `images`, which come from `prepare`."""
        samples, detections = chain.from_iterable(image.samples for image in images), deque[Boxes]()
        for chunk in batched(samples, 4 * self.batch_size):
            detections += self._detect(chunk)
        merged = (
            tiling.merge_boxes([detections.popleft() for _ in tiling.cells]) if tiling else detections.popleft()
            for *_, tiling in images
        )
        return [self._apply_thresholds(boxes) for boxes in merged]

    def _detect(self, samples: Sequence[dict]) -> list[Boxes]:
        by_shape, detections, limit = defaultdict(list), dict[int, Boxes](), self.predictor.max_detections
        for index, sample in enumerate(samples):
            by_shape[self.predictor.get_batch_key(sample)].append(index)
        for indices in by_shape.values():
            for batch in batched(indices, self.batch_size):
                detections |= zip(batch, self.predictor.detect([samples[index] for index in batch]), strict=True)
        min_score = max(self.score_thr, self.predictor.metadata.thresholds.overall)
        if limit < (self._limit or math.inf) and any(
            (boxes.scores > min_score).sum() >= limit for boxes in detections.values()
        ):
            remedy = 'Export it again with' if isinstance(self.predictor, OnnxModel) else 'Pass'
            self._warn_once(
                'limit', f'An image has reached the limit of {limit:,} detections. {remedy} --max-detections N.'
            )
        return [detections[index] for index in range(len(samples))]

    def _apply_thresholds(self, detections: Boxes) -> Detections:
        boxes, scores, labels = detections
        order, is_shown = np.argsort(-scores, kind='stable'), scores > np.array(self.class_thresholds)[labels]
        kept = order[is_shown[order]][: self._limit]
        names = [self.classes[label] for label in labels[kept]]
        return Detections(boxes[kept], scores[kept], labels[kept], names, tuple(self.classes))

    def _warn_once(self, topic: str, message: str | None) -> None:
        if message and topic not in self._warned_of:
            self._warned_of.add(topic)
            warnings.warn(message, ResultWarning, stacklevel=2)
