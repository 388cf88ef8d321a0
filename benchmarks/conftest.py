"""Times an op beside its rival, on the GPU if there is one, after checking that they agree."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["ours", "rival"])
def race(request, benchmark):
    """race(title, ours, rival, inputs) times this test's contender; backward adds the gradients."""

    def run(title, ours, rival, inputs, *, backward=False, tolerance=1e-4):
        if request.param == "rival" and not rival:
            pytest.skip("the rival is absent")
        if request.param == "ours" and rival:
            with torch.no_grad():
                got, want = ours(*inputs).float(), rival(*inputs).float()
            assert (got - want).norm() <= tolerance * want.norm()
            del got, want

        contender = ours if request.param == "ours" else rival
        inputs = [t.detach().requires_grad_(backward) for t in inputs]
        upstream = torch.randn_like(contender(*inputs)) if backward else None
        on_gpu = inputs[0].is_cuda

        def call():
            out = contender(*inputs)
            if backward:
                torch.autograd.grad(out, inputs, upstream)
            if on_gpu:
                torch.cuda.synchronize()

        benchmark.group = title + (", forward + backward" if backward else "")
        benchmark.extra_info["torch"] = torch.__version__
        benchmark.extra_info["device"] = torch.cuda.get_device_name() if on_gpu else "cpu"
        benchmark.pedantic(call, warmup_rounds=5 if on_gpu else 1, rounds=50 if on_gpu else 5)

    return run
