"""Each of torch's ways to write attention becomes one step."""

import pytest

from tests.torch.checks import assert_same, compiled, left_to_pytorch, steps, torch

F = torch.nn.functional


def heads(tokens=21, groups=4):
    queries = torch.randn(2, tokens, 4, 8).transpose(1, 2)
    return queries, torch.randn(2, groups, tokens, 8), torch.randn(2, groups, tokens, 8)


def check(function, *inputs, **options):
    fast = compiled(function, **options)
    assert_same(fast(*inputs), function(*inputs))
    ran = steps(fast, *inputs)
    assert [step.algorithm for step in ran].count("attention") == 1
    assert all(step.algorithm == "attention" for step in ran if "SoftMax" in step.ops)
    return fast


def test_a_query_whose_keys_are_all_masked_gives_zeros():
    mask = torch.rand(21, 21) > 0.5
    mask[3] = False
    fast = check(lambda *inputs: F.scaled_dot_product_attention(*inputs, scale=0.2), *heads(), mask)
    assert not fast(*heads(), mask)[:, :, 3].any()


def test_causal_and_grouped_attention_at_any_length():
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    inputs = heads(groups=2)
    for x in inputs:
        torch._dynamo.mark_dynamic(x, 2)
    fast = check(attend, *inputs)
    assert_same(fast(*(inputs := heads(30, groups=2))), attend(*inputs))


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v, mask: (q @ k.mT / 3).masked_fill(mask, -1e9).softmax(-1) @ v,
        lambda q, k, v, _: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
        lambda q, k, v, _: F.scaled_dot_product_attention(q[0], k[0], v[0]),
    ],
    ids=["masked_fill", "einsum", "three axes"],
)
def test_attention_in_pieces(attend):
    check(attend, *heads(), torch.rand(2, 1, 1, 21) > 0.5)


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_an_encoder_layer(norm_first, activation):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, activation=activation, norm_first=norm_first, batch_first=True)
    padding, causal = torch.arange(21) >= torch.tensor([[21], [9]]), torch.ones(21, 21, dtype=torch.bool).triu(1)
    check(layer.eval(), torch.randn(2, 21, 16), causal if norm_first else None, padding)


def test_the_module_for_multiple_heads():
    module = torch.nn.MultiheadAttention(16, 2, batch_first=True).eval()
    check(lambda x: module(x, x, x, need_weights=False)[0], torch.randn(2, 21, 16))


def test_a_boolean_buffer_may_mask_weights():
    class Masked(torch.nn.Linear):
        def forward(self, x):
            return F.linear(x, torch.where(self.kept, self.weight, 0.0).masked_fill(self.dropped, 0), self.bias)

    layer, x = Masked(8, 8), torch.randn(3, 8)
    layer.register_buffer("kept", torch.rand(8, 8) > 0.5)
    layer.register_buffer("dropped", torch.rand(8) > 0.5)
    fast = compiled(layer)
    for _ in range(2):
        assert_same(fast(x), layer(x))
        layer.dropped.logical_not_()


@pytest.mark.parametrize("late", ["mask", "values", "queries"])
def test_attention_with_one_operand_that_waits_for_pytorch(late):
    """The ops that need only the other operands could run a partition earlier."""
    layer, x = torch.nn.Linear(8, 8), torch.randn(1, 2, 5, 8)

    def attend(x):
        early = layer(x)
        waiting = early.cumsum(-1)
        queries = waiting if late == "queries" else early
        values = waiting if late == "values" else early
        mask = (waiting[..., 0] > 0)[:, :, None] if late == "mask" else None
        return torch.nn.functional.scaled_dot_product_attention(queries, early, values, mask, is_causal=mask is None)

    fast = compiled(attend)
    assert_same(fast(x), attend(x))
    assert not any("attention" in op for op in left_to_pytorch(fast, x))
