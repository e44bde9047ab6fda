"""The towers' attention, and the choice of keys in sparse attention."""

import pytest
import torch

from plait.kernels.attention import Documents
from plait.kernels.image_attention import IMAGE_ATTENTION, attention_by_image
from plait.kernels.sparse_attention import SPARSE_ATTENTION, select_by_sorting, select_by_threshold
from plait.kernels.table import Choice, KernelTable, Target


def test_a_patch_sees_all_of_its_own_image_and_no_other():
    images = Documents((5, 1, 8), torch.device("cpu"))
    q, k, v = Target().random(*[(14, 2, 8)] * 3)
    q, k = q.roll(1, 0), k.flip(0)
    scores = torch.einsum("qhd,khd->hqk", q, k) * 0.3
    scores = scores.masked_fill(images.owners[:, None] != images.owners, -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
    torch.testing.assert_close(attention_by_image(q, k, v, images, 0.3), expected)


@pytest.mark.gpu
def test_the_fast_kernels_agree_with_their_twins_on_a_gpu():
    table = KernelTable(Target(torch.device("cuda", 0), torch.bfloat16))
    if table.target.capability < (8, 0):
        pytest.skip("no FlashAttention")
    table.choose(IMAGE_ATTENTION, 72)
    assert table.choices == [Choice("image attention", "FlashAttention 2")]
    assert table.choose(SPARSE_ATTENTION) is select_by_threshold


@pytest.mark.parametrize("count", [1, 7, 39])
@pytest.mark.parametrize("distinct_scores", [1, 3, 1000])
def test_a_top_k_breaks_ties_as_a_stable_sort_does(count, distinct_scores):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randint(distinct_scores, (40, 40), generator=generator).float()
    scores *= torch.randint(2, (40, 40), generator=generator) * 2 - 1  # with zeros of both signs
    scores.masked_fill_(torch.ones(40, 40).triu(1).bool(), -torch.inf)
    assert torch.equal(select_by_threshold(scores, count), select_by_sorting(scores, count))


@pytest.mark.parametrize("plain", [False, True])
def test_the_table_says_that_sparse_attention_is_slow(plain):
    table = KernelTable(plain=plain)
    table.choose(SPARSE_ATTENTION)
    assert "slow on a GPU" in table.choices[0].kernel
