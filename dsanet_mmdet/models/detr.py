"""A frozen DETR, without its ResNet, that proposes objects."""

import torch
from mmdet.models.layers import MLP
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from mmengine.runner import CheckpointLoader
from torch import Tensor, nn

from dsanet_mmdet.errors import UserError
from dsanet_mmdet.layers.detr_transformer import Decoder, Encoder, encode_sine_positions
from dsanet_mmdet.layers.guidance import Proposals, disable_autocast
from dsanet_mmdet.layers.padding import Extents

RESNET_PREFIX = 'model.backbone.conv_encoder.model.'


@MODELS.register_module()
class DetrProposer(BaseModule):
    """Turns the last stage of DETR's ResNet into proposals. The defaults are those of `facebook/detr-resnet-50`."""

    def __init__(
        self,
        in_channels: int = 2048,
        embed_dims: int = 256,
        feedforward_channels: int = 2048,
        num_layers: int = 6,
        num_queries: int = 100,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.input_projection = nn.Conv2d(in_channels, embed_dims, 1)
        self.encoder = Encoder(num_layers, embed_dims, feedforward_channels)
        self.decoder = Decoder(num_layers, embed_dims, feedforward_channels)
        self.query_position_embeddings = nn.Embedding(num_queries, embed_dims)
        self.class_labels_classifier = nn.Linear(embed_dims, 92)  # COCO's ids, and last "no object"
        self.bbox_predictor = MLP(embed_dims, embed_dims, 4, 3)
        self.requires_grad_(False)

    def init_weights(self) -> None:
        if source := (self.init_cfg or {}).get('checkpoint'):
            state = CheckpointLoader.load_checkpoint(source, map_location='cpu', logger='silent')
            transformer_state = {
                name.removeprefix('model.'): state[name] for name in state if not name.startswith(RESNET_PREFIX)
            }
            try:
                self.load_state_dict(transformer_state)
            except RuntimeError as error:
                raise UserError(
                    f'{source} does not hold the weights of DETR. Pass a copy of the model.safetensors of '
                    'facebook/detr-resnet-50, or name another config.'
                ) from error

    @torch.no_grad()
    def forward(self, x: Tensor, canvas: tuple[int, int], extents: Extents | None = None) -> Proposals:
        """Return the proposals for the features `x` (B, C, H, W) of a batch of `canvas` (height, width) pixels."""
        mask = torch.ones_like(x[:, 0], dtype=torch.bool) if extents is None else extents.get_mask(x)
        cells = self.input_projection(x).flatten(2).mT.contiguous()
        positions, is_inside = encode_sine_positions(mask, cells.shape[2]), None if extents is None else mask.flatten(1)
        cells = self.encoder(cells, positions, is_inside)
        embeddings = self.decoder(self.query_position_embeddings.weight, cells, positions, is_inside).float()
        with disable_autocast(x):
            logits, fractions = self.class_labels_classifier(embeddings), self.bbox_predictor(embeddings).sigmoid()
        if extents is None:
            sizes = torch.stack([torch.full((), side, device=x.device) for side in canvas])[None]
        else:
            sizes = torch.tensor(extents.sizes).to(x.device, non_blocking=True)
        objectness = logits[..., :-1].logsumexp(-1) - logits[..., -1]
        return Proposals(fractions * sizes.flip(1).repeat(1, 2)[:, None], objectness, embeddings)
