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
