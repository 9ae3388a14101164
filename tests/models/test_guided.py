import copy
import re

import pytest
import torch
from mmdet.models.layers import DetrTransformerDecoder, DetrTransformerEncoder, SinePositionalEncoding
from safetensors.torch import save_file

from dsanet_mmdet.backends import apply_fast_path
from dsanet_mmdet.errors import UserError
from dsanet_mmdet.inference.export import _trace_model, check_agreement
from dsanet_mmdet.layers.detr_transformer import Decoder, Encoder, encode_sine_positions
from dsanet_mmdet.layers.guidance import ProposalAttention, Proposals
from dsanet_mmdet.layers.padding import Extents
from dsanet_mmdet.models.detector import Pyramid
from dsanet_mmdet.models.detr import RESNET_PREFIX, DetrProposer
from dsanet_mmdet.runs import weights
from dsanet_mmdet.runs.config_files import load_config
from dsanet_mmdet.runtime.complexity import measure_complexity
from tests.helpers import build, compute_total_loss, make_batch, shrink_model

GUIDED = 'retinanet-conf_guided-r50_fpn_finetune'
MMDETS_NAMES = {
    'layernorm': 'post_norm',
    'self_attn_layer_norm': 'norms.0',
    'encoder_attn_layer_norm': 'norms.1',
    r'self_attn\.': 'self_attn.attn.',
    r'encoder_attn\.': 'cross_attn.attn.',
    'fc1': 'ffn.layers.0.0',
    'fc2': 'ffn.layers.1',
}


def like(ours, reference, last_norm):
    state = ours.state_dict()
    for value in state.values():
        value.normal_(std=0.3)
    for old, new in {**MMDETS_NAMES, 'final_layer_norm': last_norm}.items():
        state = {re.sub(old, new, name): value for name, value in state.items()}
    for name in [name for name in state if 'q_proj' in name]:
        state[name.replace('q_proj.', 'in_proj_')] = torch.cat([state.pop(name.replace('q_', f'{x}_')) for x in 'qkv'])
    reference.load_state_dict(state)
    return reference.eval()


def test_the_transformer_equals_mmdets():
    attention = dict(embed_dims=16, num_heads=8)
    layer = dict(self_attn_cfg=attention, ffn_cfg=dict(embed_dims=16, feedforward_channels=24))
    encoder, decoder = Encoder(2, 16, 24), Decoder(2, 16, 24)
    stock_encoder = like(encoder, DetrTransformerEncoder(2, layer), 'norms.1')
    stock_decoder = like(decoder, DetrTransformerDecoder(2, {**layer, 'cross_attn_cfg': attention}), 'norms.2')
    (cells, positions), queries, inside = torch.randn(2, 2, 7, 16), torch.randn(5, 16), torch.rand(2, 7) < 0.7
    memory = stock_encoder(cells, positions, ~inside)
    expected = stock_decoder(torch.zeros(2, 5, 16), memory, memory, queries.expand(2, 5, 16), positions, ~inside)[-1]
    torch.testing.assert_close(decoder(queries, encoder(cells, positions, inside), positions, inside), expected)


def test_the_positions_equal_mmdets():
    inside = Extents(torch.tensor([[128, 160], [64, 96]]), (128, 160)).get_mask(torch.empty(2, 1, 4, 5))
    expected = SinePositionalEncoding(8, normalize=True)(~inside).flatten(2).mT
    torch.testing.assert_close(encode_sine_positions(inside, 16), expected)


def test_padding_changes_no_proposal():
    proposer, x = DetrProposer(8, 16, 16, 2, 5), torch.randn(2, 8, 4, 5)
    padded = proposer(x, (128, 160), Extents(torch.tensor([[128, 160], [64, 96]]), (128, 160)))
    for together, alone in zip(padded, proposer(x[1:, :, :2, :3], (64, 96)), strict=True):
        torch.testing.assert_close(together[1:], alone, atol=1e-3, rtol=1e-4)


def test_a_cell_takes_the_proposal_that_is_centred_on_it():
    centres = torch.stack(torch.meshgrid(torch.arange(20.0), torch.arange(10.0), indexing='xy'), -1) * 8 + 4
    boxes = torch.tensor([[[20.0, 28, 40, 44], [92, 28, 36, 40], [20, 28, 400, 400]]])
    proposals = Proposals(boxes, torch.full((1, 3), 3.0), torch.randn(1, 3, 6))
    advice = ProposalAttention(6, 4)(proposals, torch.cat([centres - 20, centres + 20], -1))
    torch.testing.assert_close(advice.boxes[0, 3, [2, 11]], boxes[0, :2], atol=0.01, rtol=0)
    assert advice.presence[0, 3, 2] > 0.99 > 0.01 > advice.presence[0, 9, 19]


def test_before_training_the_best_detection_lies_on_the_proposal():
    head = build(shrink_model(load_config(GUIDED).model)).bbox_head
    head.init_weights()
    features = Pyramid(torch.zeros(1, 32, side, side) for side in (16, 8, 4, 2, 1))
    features.proposals = Proposals(torch.tensor([[[60.0, 52, 30, 50]]]), torch.tensor([[6.0]]), torch.zeros(1, 1, 16))
    cfg = {**head.test_cfg, 'score_thr': 0}
    boxes, scores, _ = head.select_candidates(
        head.collect_outputs(*head.forward_for_prediction(features)), torch.tensor([[128, 128]]), cfg
    )
    assert boxes[0, scores.argmax()].tolist() == pytest.approx([45, 27, 75, 77], abs=4)


def test_detr_votes_on_the_boxes_that_it_agrees_with():
    head = build(shrink_model(load_config(GUIDED).model)).bbox_head
    anchors, zeros = torch.tensor([[0.0, 0, 40, 40], [100, 0, 140, 40]]), torch.zeros(1, 4, 1, 2)
    proposals = Proposals(torch.tensor([[[25.0, 20, 50, 40]]]), torch.tensor([[20.0]]), None)  # An IoU of 0.8
    deltas, confidence = head._apply_votes(anchors, zeros, zeros[:, :1], proposals)
    expected = [[0, 0, 40 + 0.6 * 0.8 * 10, 40], [100, 0, 140, 40]]
    torch.testing.assert_close(head.decode(anchors, deltas.flatten(2)[0].T), torch.tensor(expected))
    assert confidence.sigmoid().flatten().tolist() == pytest.approx([0.5**0.7 * entry**0.3 for entry in (0.85, 0.25)])


def test_the_fast_path_gives_the_same_loss_and_leaves_detr_frozen(device):
    cfg = shrink_model(load_config(GUIDED).model)
    cfg.proposer.embed_dims = cfg.bbox_head.embed_dims = 64  # CUDA's kernels need heads of 8.
    plain = build(cfg).to(device).train()
    apply_fast_path(fast := copy.deepcopy(plain), 'bf16', device)
    data = make_batch()
    (loss := compute_total_loss(fast, data)).backward()
    assert loss.item() == pytest.approx(compute_total_loss(plain, data).item(), rel=0.05)
    learning = {name.partition('.')[0] for name, weight in fast.named_parameters() if weight.grad is not None}
    assert learning == {'neck', 'bbox_head'}


def test_its_arithmetic_can_be_counted():
    shrink_model((cfg := load_config(GUIDED)).model)
    assert measure_complexity(cfg, 128, 128).multiply_adds > measure_complexity(cfg, 64, 64).multiply_adds > 0


def test_it_exports():
    cfg = shrink_model(load_config(GUIDED).model)  # With one level, which is quicker to trace
    cfg.neck.fpn.update(start_level=3, num_outs=1)
    cfg.bbox_head.anchor_generator.strides = [32]
    model = build(cfg).eval().requires_grad_(False)
    check_agreement(_trace_model(model), model)


def test_both_halves_of_detr_come_from_one_file_and_another_file_is_refused(tmp_path):
    cfg = shrink_model(load_config(GUIDED).model)
    trained = build(copy.deepcopy(cfg))
    resnet = {RESNET_PREFIX + name: value for name, value in trained.backbone.state_dict().items()}
    rest = {f'model.{name}': value for name, value in trained.proposer.state_dict().items()}
    cfg.backbone.init_cfg = cfg.proposer.init_cfg = dict(type='Pretrained', checkpoint=f'{tmp_path}/w.safetensors')
    save_file(resnet | rest, tmp_path / 'w.safetensors')
    weights.initialize(model := build(copy.deepcopy(cfg)))
    for part in ('backbone', 'proposer'):
        torch.testing.assert_close(getattr(model, part).state_dict(), getattr(trained, part).state_dict())
    save_file(resnet, tmp_path / 'w.safetensors')
    with pytest.raises(UserError, match='weights of DETR'):
        weights.initialize(build(cfg))
