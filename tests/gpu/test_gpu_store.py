"""The gradient store on the host stand-in for CUDA: waits and graphs."""

import host_gpu
import pytest
import torch
from host_cuda import capture, recorded

import slimstep.optim as so

pytestmark = pytest.mark.slow


@pytest.fixture
def started(install):
    install(host_gpu.CUDA.slimstep_backend())

    def start(**options):
        param = torch.zeros(5000, requires_grad=True)
        return param, so.SGD([param], lr=1.0, backend="cuda-on-host", **options)

    return start


def test_clipping_waits_for_nothing(started):
    param, optimizer = started(gradients="int8")
    for _ in range(2):
        with recorded() as seen:
            optimizer.zero_grad(), param.sum().backward()
            torch.nn.utils.clip_grad_norm_(param, 1.0), optimizer.step()
    assert (seen.waits, seen.copies) == ([], [])
    assert param.norm().item() == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("is_option", [True, False])
def test_an_eager_step_after_a_captured_backward_is_refused(started, is_option):
    param, optimizer = started(gradients="int8" if is_option else None)
    is_option or optimizer.accumulate_in_backward("int8")
    param.sum().backward(), optimizer.step(), optimizer.zero_grad()
    with host_gpu.Graph() as graph:
        param.sum().backward()
    graph.replay()
    with pytest.raises(RuntimeError, match="capture both"):
        optimizer.step()
    assert optimizer.step_count == 1
    optimizer.zero_grad(), param.sum().backward(), optimizer.step()
    assert param.mean().item() == pytest.approx(-2, rel=0.01)


def test_a_captured_step_after_an_eager_backward_is_refused(started):
    """Its replays would go on using the first gradient's norm, and miss any clipping."""
    param, optimizer = started(gradients="int8", capturable=True)
    param.sum().backward(), optimizer.step()
    with host_gpu.Graph(), pytest.raises(RuntimeError, match="capture both"):
        optimizer.step()


def test_a_graph_cannot_go_on_with_an_eager_sum(started):
    param, _optimizer = started(gradients="int8", capturable=True)
    param.sum().backward()
    with host_gpu.Graph(), pytest.raises(RuntimeError, match=r"zero_grad\(\) before"):
        param.sum().backward()


def test_each_replay_of_backward_and_step_moves_the_weights(started):
    param, optimizer = started(gradients="int8", capturable=True)
    grad = torch.ones(5000)
    param.register_hook(lambda _: grad.detach())  # Its memory stays, as in a graph's pool.
    param.sum().backward(), optimizer.step(), optimizer.zero_grad()
    with host_gpu.Graph() as graph:  # It holds the launches back, and lets torch's operations run.
        param.sum().backward()
    replay_step = capture(optimizer.step)
    for _ in range(2):
        graph.replay(), replay_step()
    assert optimizer.step_count == 3 and param.mean().item() == pytest.approx(-3, rel=0.01)
