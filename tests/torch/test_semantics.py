"""In-place ops, views, modes and sizes behave as in eager mode."""

import copy
from concurrent.futures import ThreadPoolExecutor

from tests.torch.checks import assert_same, compiled, left_to_pytorch, our_convolutions, small_network, torch

F = torch.nn.functional


def test_inputs_are_changed_and_views_share_memory():
    def edit(x):
        x[:, :2].relu_()
        y = x * 2
        flat = y.view(-1)
        y[0] += 1
        return x[1], y, flat, y.clone()

    ours = torch.randn(2, 4, 6)
    theirs = ours.clone()
    results, expected = compiled(edit)(ours), edit(theirs)
    for row, y, *_ in (results, expected):
        row.add_(1), y.mul_(3)
    assert_same((ours, results), (theirs, expected))


def test_one_tensor_given_twice():
    def edit(a, b):
        a.mul_(2)
        return a + b

    x = torch.randn(4, 6)
    y = x.clone()
    assert_same((compiled(edit)(x, x[0]), x), (edit(y, y[0]), y))


def test_a_running_state_is_updated_and_packs_nothing(packings):
    class Smoothed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.last = small_network(), torch.zeros(1, 8, 12, 12)
            self.register_buffer("total", torch.zeros(1, 8, 12, 12))

        def forward(self, x):
            self.last = self.layers(x + self.last)
            self.total += self.last
            return self.total * 2

    model, twin, x = Smoothed(), Smoothed(), torch.randn(1, 8, 12, 12)
    fast = compiled(model)
    for _ in range(4):
        assert_same((fast(x), model.total), (twin(x), twin.total))
    assert len(packings) == 1


def test_training_mode_without_gradients():
    model, x = small_network().append(torch.nn.Dropout()).train(), torch.randn(2, 8, 12, 12)
    twin, results = copy.deepcopy(model), []
    for each in (compiled(model), twin):
        torch.manual_seed(1)
        results.append(each(x))
    assert_same((results[0], model.state_dict()), (results[1], twin.state_dict()))


def test_random_numbers_are_drawn_in_order():
    def noisy(x):
        return torch.rand_like(x.relu()) + 2 * torch.rand(x.shape)

    x, results = torch.randn(4, 6), []
    for each in (compiled(noisy), noisy):
        torch.manual_seed(1)
        results.append(each(x))
    assert_same(*results)


def test_autocast_stays_in_pytorch():
    model, x = small_network(), torch.randn(1, 8, 12, 12)
    fast = compiled(model)
    assert_same(fast(x), model(x))
    with torch.autocast("cpu"):
        assert_same(fast(x), model(x))
        assert our_convolutions(fast, x) == 0


def test_inputs_of_any_strides():
    model, wide = small_network(), torch.randn(1, 8, 12, 24)
    negated = torch.complex(wide, wide).conj().imag
    for x in (wide[..., 1::2], wide[:, :1, :, :12].expand(1, 8, 12, 12), negated, wide.clone().requires_grad_()):
        assert_same(compiled(model, dynamic=False)(x), model(x))


def test_a_new_size_repeats_no_pass(packings):
    layers = small_network()

    def model(x):
        y = F.interpolate(F.max_pool2d(layers(x), 2), size=x.shape[2:], mode="bilinear")
        z = F.interpolate(y, scale_factor=2.0)[..., : x.shape[3] - 1]
        return y, z.reshape(x.shape[0], 8, -1).relu(), y / x.shape[2]

    fast = compiled(model, dynamic=True)
    for shape in ((2, 8, 12, 14), (3, 8, 21, 17), (5, 8, 30, 10)):
        x = torch.randn(shape)
        assert_same(fast(x), model(x))
    assert len(packings) == 1 and left_to_pytorch(fast, x) == ["aten.div"]


def test_a_size_that_depends_on_the_data():
    def positives(x):
        return x.relu()[x > 0].exp() + 1

    fast = compiled(positives, fullgraph=True)
    for x in torch.randn(2, 20):
        assert_same(fast(x), positives(x))


def test_many_callers_at_once():
    model, inputs = small_network(), [torch.randn(1, 8, 40, 40) for _ in range(16)]
    fast = torch.no_grad()(compiled(model))
    expected = [fast(x) for x in inputs]
    with ThreadPoolExecutor(4) as callers:
        assert_same(list(callers.map(fast, inputs)), expected, 0)


def test_a_batch_that_depends_on_the_data_keeps_its_layout():
    norm = torch.nn.BatchNorm2d(4).eval()

    def chosen(x, mask):
        images = x[mask]
        torch._check(images.shape[0] > 0)
        return norm(images)

    x, mask = torch.randn(3, 5, 6, 4).movedim(-1, 1), torch.tensor([True, False, True])
    assert_same(compiled(chosen, fullgraph=True)(x, mask), chosen(x, mask))
