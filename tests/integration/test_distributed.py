"""Context parallelism and DTensor, on 2 and 4 gloo processes. The checks are in their own file."""

import multiprocessing.connection

import pytest
from support import distributed_checks

pytestmark = pytest.mark.not_emulated


class Ranks:
    """Processes that outlive a check, because starting them takes longer than running it."""

    def __init__(self, world, folders):
        self.world, self.folders, self.processes = world, folders, []

    def start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor.debug"])
        store = self.folders.mktemp("gloo") / "store"
        self.connections = []
        for rank in range(self.world):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=distributed_checks.serve, args=(rank, self.world, store, theirs), daemon=True
            )
            process.start()
            self.connections.append(ours)
            self.processes.append(process)

    def run(self, name):
        if not self.processes:
            self.start()
        waiting = list(self.connections)
        for connection in waiting:
            connection.send(name)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, timeout=180)
            if failure := ready[0].recv() if ready else "no answer from some rank":
                self.stop()  # the others may be waiting for the one that failed
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])

    def stop(self):
        while self.processes:
            process = self.processes.pop()
            process.kill()
            process.join()


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        ranks = Ranks(request.param, tmp_path_factory)
        yield ranks
        ranks.stop()


@pytest.mark.parametrize("name", distributed_checks.CHECKS)
def test_matches_one_process(ranks, name):
    ranks.run(name)


def test_ranks_that_share_a_gpu(ranks, gpu):
    ranks.run("context_parallel_on_a_gpu")
