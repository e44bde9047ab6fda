import pytest
import torch
from torch import nn

from plait.models import LayerNorm, RMSNorm

each_kind = pytest.mark.parametrize(
    ("ours", "torchs"), [(LayerNorm, nn.LayerNorm), (RMSNorm, nn.RMSNorm)]
)


@each_kind
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ((8,), {}),
        ((8, 1e-3), {}),
        (((3, 8),), {"eps": 1e-3}),
        ((8,), {"elementwise_affine": False}),
    ],
)
def test_torch_arguments_give_torch_results(ours, torchs, arguments, options):
    x = torch.randn(5, 3, 8)
    torch.testing.assert_close(ours(*arguments, **options)(x), torchs(*arguments, **options)(x))


@each_kind
def test_hidden_size_names_the_shape(ours, torchs):
    norm = ours(hidden_size=8, device="meta", dtype=torch.bfloat16)
    assert norm.normalized_shape == (8,)
    assert (norm.weight.device.type, norm.weight.dtype) == ("meta", torch.bfloat16)
    assert norm.state_dict().keys() == torchs(8).state_dict().keys()
    with pytest.raises(TypeError, match="one of"):
        ours(8, hidden_size=8)


@each_kind
def test_no_graph_in_evaluation(ours, torchs):
    norm, not_a_leaf = ours(8, 1e-5), torch.randn(4, 8, requires_grad=True) * 2
    assert norm(not_a_leaf).grad_fn is not None
    output = norm.eval()(not_a_leaf)
    assert output.grad_fn is None
    torch.testing.assert_close(output, torchs(8, 1e-5)(not_a_leaf))
