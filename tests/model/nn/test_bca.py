import pytest
import torch
from torch.nn import functional as F

from diffpillars import BCA, GlobalTokens, InputError

COUNTS = [5, 0, 2]


@pytest.fixture
def block(device):
    """With gains at which every branch matters."""
    block = BCA(12).to(device)
    for gain in block.gains:
        torch.nn.init.normal_(gain)
    return block


@pytest.fixture
def inputs(device):
    given = torch.randn(3, 5, 12), torch.tensor(COUNTS), torch.randn(3, 8, 256)
    return [t.to(device) for t in given]


def test_bca_is_the_published_formula(block, inputs):
    got, scores = block(*inputs), block.relations(*inputs[:2])
    block, (objects, _, tokens) = block.double(), inputs

    def attend(layer, a, b):
        q, k, v = (t.split(32, dim=1) for t in (layer.q(a), *layer.kv(b).chunk(2, dim=1)))
        weights = [(x @ y.T / 16).softmax(dim=1) for x, y in zip(q, k, strict=True)]
        heads = [w @ z for w, z in zip(weights, v, strict=True)]
        return layer.out(torch.cat(heads, dim=1)), sum(weights) / 8

    for b, count in enumerate(COUNTS):
        z, norms, gains = block.embed(objects[b, :count].double()), block.norms, block.gains
        related, weights = attend(block.relation, norms[0](z), norms[0](z))
        scene, _ = attend(block.scene, norms[1](z), norms[2](tokens[b].double()))
        y = z + gains[0] * related + gains[1] * scene
        want = F.pad(y + gains[2] * block.mlp(norms[3](y)), (0, 0, 0, 5 - count))
        torch.testing.assert_close(got[b].double(), want, atol=1e-4, rtol=0)
        torch.testing.assert_close(scores[b], F.pad(weights, (0, 5 - count) * 2).float())


def test_permuting_the_objects_permutes_the_result(block, inputs):
    objects, counts, tokens = inputs
    order = [3, 0, 4, 2, 1]
    permuted = block(objects[:1, order], counts[:1], tokens[:1])
    torch.testing.assert_close(permuted, block(*inputs)[:1, order], atol=1e-5, rtol=1e-5)


def test_nothing_leaks_between_images_or_from_padding(block, inputs):
    objects, counts, tokens = inputs
    before = block(*inputs)
    objects[0], tokens[0], objects[2, 2:] = 9 * objects[0], -tokens[0], torch.nan
    after = block(objects.requires_grad_(), counts, tokens.requires_grad_())
    assert torch.equal(after[1:], before[1:]) and not torch.equal(after[0], before[0])

    after[2, 0].sum().backward()
    assert objects.grad.any(dim=2).nonzero().tolist() == [[2, 0], [2, 1]]
    assert tokens.grad.flatten(1).any(dim=1).tolist() == [False, False, True]
    assert all(p.grad.isfinite().all() for p in block.parameters())


def test_a_new_block_is_its_embedding_and_has_the_published_size():
    block, objects = BCA(), torch.randn(2, 4, 256)
    out = block(objects, torch.tensor([4, 4]), GlobalTokens(24)(torch.randn(2, 24, 3, 5)))
    torch.testing.assert_close(out, block.embed(objects), atol=1e-4, rtol=0)
    assert round(sum(p.numel() for p in block.parameters()) / 1e6, 2) == 0.73


def test_bad_shapes_are_named():
    with pytest.raises(InputError, match=r"\[B, N, inputs\]"):
        BCA()(torch.zeros(4, 256), torch.tensor([4]), torch.zeros(1, 8, 256))
    with pytest.raises(InputError, match="must divide"):
        BCA(heads=7)
