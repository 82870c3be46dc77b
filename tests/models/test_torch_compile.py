import pytest
import torch
from torch import nn

pytestmark = pytest.mark.slow


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    with torch.no_grad():
        yield lambda function, **options: torch.compile(
            function, backend="dispatch_profiler", **options
        )


def test_a_block_is_built_twice_for_ten_batch_sizes(compiled, caplog):
    block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    with torch.inference_mode():
        made_for_inference = nn.Linear(32, 8)
    model = nn.Sequential(block, made_for_inference)
    fast = compiled(model, mode="reduce-overhead")
    for batch in range(1, 11):
        x = torch.randn(batch, 6, 32)
        torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert caplog.text.count("is building a graph") == 2


@pytest.mark.filterwarnings("ignore:dispatch_profiler leaves to eager")
def test_aliases_strides_and_changing_numbers_are_as_in_eager(compiled):
    def aliasing(x):
        product = x @ x.T
        row = product[0]
        torch._dynamo.graph_break()
        row.zero_()
        return product

    def scaled(x, factor):
        return (x @ x.T * factor).T

    x = torch.randn(8, 8)
    torch.testing.assert_close(compiled(aliasing)(x), aliasing(x))
    fast = compiled(scaled)
    for factor in (0.5, 1.5, 2.5):
        torch.testing.assert_close(fast(x, factor), scaled(x, factor), check_stride=True)


def test_unsigned_and_boolean_results_keep_their_types(compiled):
    def brightened(image):
        return image + 100, image.float() > 140

    image = torch.arange(120, 152, dtype=torch.uint8).reshape(4, 8)
    torch.testing.assert_close(compiled(brightened)(image), brightened(image))


@pytest.mark.parametrize("is_fused_step", [True, False])
def test_changes_that_leave_a_parameter_s_version_alone_are_noticed(compiled, is_fused_step):
    model, x = nn.Linear(16, 8), torch.randn(4, 16)
    fast = compiled(model)
    before = fast(x)
    if is_fused_step:
        model.weight.grad = torch.zeros(8, 16)
        model.weight.grad[0, 1] = 1  # No sampled element changes.
        torch.optim.AdamW([model.weight], lr=1, weight_decay=0, fused=True).step()
    else:
        model.weight.data.mul_(2)
    torch.testing.assert_close(fast(x), model(x))
    assert not torch.allclose(before, model(x))


def test_results_of_an_inner_no_grad_require_none(compiled):
    def both(x):
        with torch.no_grad():
            fixed = x @ x
        return fixed, x + 1

    with torch.enable_grad():
        results = compiled(both)(torch.randn(8, 8, requires_grad=True))
        assert torch.is_grad_enabled()
    assert [each.requires_grad for each in results] == [False, True]


def test_an_integer_that_keeps_changing_stops_being_built_for(compiled, caplog):
    fast, x = compiled(lambda x, shift: x.roll(shift) * shift), torch.randn(16)
    with pytest.warns(UserWarning, match="keeps changing"):
        results = [fast(x, shift) for shift in range(2, 12)]
    torch.testing.assert_close(results, [x.roll(shift) * shift for shift in range(2, 12)])
    assert caplog.text.count("is building a graph") == 4


def test_random_numbers_follow_the_seed(compiled):
    def noisy(x):
        return nn.functional.dropout(x, 0.5) + torch.rand_like(x)

    fast, x = compiled(noisy), torch.ones(32)
    torch.manual_seed(3)
    expected = [noisy(x), noisy(x)]
    torch.manual_seed(3)
    with pytest.warns(UserWarning, match="draws random numbers"):
        torch.testing.assert_close([fast(x), fast(x)], expected)


def test_a_build_is_found_again_only_for_the_same_graph_and_weights(compiled, caplog):
    model, x = nn.Sequential(nn.Linear(16, 8), nn.Dropout(), nn.ReLU()).eval(), torch.randn(4, 16)

    def builds_so_far():
        torch.compiler.reset()
        torch.testing.assert_close(compiled(model)(x), model(x))
        return caplog.text.count("is building a graph")

    assert [builds_so_far(), builds_so_far()] == [1, 1]
    model[0].weight[0, 1] += 1
    assert builds_so_far() == 2
    model[2] = nn.Tanh()
    assert builds_so_far() == 3


def test_int8_is_calibrated_on_the_first_calls_which_run_in_eager(compiled):
    model = nn.Linear(64, 48).eval()
    fast = compiled(model, options={"precision": "int8", "samples": 2})
    inputs = [torch.randn(24, 64) for _ in range(3)]
    errors = [(fast(x) - model(x)).norm() / model(x).norm() for x in inputs]
    assert errors[:2] == [0, 0]
    assert 1e-3 < errors[2] < 0.02
