"""`dsanet export --out DIR`: a directory to share, with a model card."""

import re
from dataclasses import replace
from pathlib import Path

from dsanet_mmdet import __version__
from dsanet_mmdet.config.flags import Flags
from dsanet_mmdet.data.preprocessing import find_resize_step
from dsanet_mmdet.files import SIGNATURE
from dsanet_mmdet.inference.trained_model import TrainedModel
from dsanet_mmdet.models.candidates import allow_detections
from dsanet_mmdet.nested import get_type_name
from dsanet_mmdet.output_directory import OutputDirectory
from dsanet_mmdet.runs.checkpoint import build_checkpoint_entry, convert_to_primitives
from dsanet_mmdet.runs.shared import write_shared


def export_directory(source: str, config: str | None, path: Path, flags: Flags) -> None:
    """Write the model `source`, described by `config` if given, to the directory `path` at the sizes of `flags`."""
    trained = TrainedModel(source, flags.image_size, flags.tile, config)
    steps = iter(trained.metadata.steps)  # They have the sizes that the flags ask for, but none of them loads anything.
    pipeline = [
        stored if get_type_name(stored).startswith('Load') else next(steps)
        for stored in trained.record.test_pipeline or ()
    ]
    model = convert_to_primitives(trained.record.model, without_directories=True)
    if flags.max_detections:
        allow_detections(model.get('test_cfg'), flags.max_detections, at_least=False)
    record = replace(trained.record, model=model, test_pipeline=pipeline, viewing=trained.metadata.preprocessing)
    # The metrics hold only for the model's own sizes.
    figures = {} if flags.image_size or flags.tile else convert_to_primitives(trained.figures)
    meta = {'dsanet': build_checkpoint_entry(record, trained.conditions), 'figures': figures}
    write_shared(
        OutputDirectory(path, [trained.metadata.source]),
        trained.model.state_dict(),
        meta,
        render_model_card(trained, figures),
    )
    source = trained.metadata.source
    print(f'Wrote {path} from {source}. Its README.md is the model card: add your data and licence to it.')


def render_model_card(trained: TrainedModel, figures: dict) -> str:
    """Return the Markdown card of `trained`, with its validation `figures`."""
    from huggingface_hub import ModelCard, ModelCardData

    model, metadata = trained.record.model, trained.metadata
    backbone, data = model.get('backbone') or {}, trained.conditions.get('the training data')
    metrics = {
        name: value for name, value in figures.items() if isinstance(value, float) and value >= 0 and '/' in name
    }
    card = ModelCard.from_template(
        ModelCardData(library_name=SIGNATURE, pipeline_tag='object-detection'),
        template_path=str(Path(__file__).with_name('model_card.md')),
        detector=get_type_name(model),
        backbone=f'{get_type_name(backbone)} {backbone.get("model_name") or backbone.get("depth", "")}',
        parameter_count=sum(weight.numel() for weight in trained.model.parameters()),
        scale=(find_resize_step(metadata.steps) or {}).get('scale'),
        version=__version__,
        training_data=data and _escape_markdown(data),
        thresholds=zip(map(_escape_markdown, metadata.classes), metadata.thresholds.by_class, strict=True),
        validation_metrics={_escape_markdown(name): value for name, value in metrics.items()},
    )
    return card.content


def _escape_markdown(text: str) -> str:
    """Return `text` with the characters that Markdown or HTML would interpret replaced by entities."""
    return re.sub(r'[\\`*\[\]<>|&#!~$:]|(?<!\w)_|_(?!\w)', lambda sign: f'&#{ord(sign[0])};', ' '.join(text.split()))
