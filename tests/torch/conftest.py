"""Every test starts with nothing compiled, with no gradients, and from one seed."""

import pytest


@pytest.fixture(autouse=True)
def fresh_torch():
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def packings(monkeypatch):
    """The programs that went through the graph passes."""
    from tilewright.torch import partition

    programs, optimise = [], partition.optimise
    monkeypatch.setattr(
        partition, "optimise", lambda program, exact: programs.append(program) or optimise(program, exact)
    )
    return programs
