"""What differs between an engine core in its own process and one in ours."""

import contextlib
from collections.abc import Iterator
from typing import cast

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core_client import EngineCoreClient, InprocClient, SyncMPClient
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.request import RequestStatus

from vllm_gemlite.host import interrupts
from vllm_gemlite.host.runners import CallerRunner, Runner, ThreadRunner

_WAIT_SECONDS = 0.02


class RemoteCore:
    """A core in its own process. It steps by itself, and no exception of ours can harm it."""

    def __init__(self, client: SyncMPClient) -> None:
        self._client = client
        self.runner: Runner = ThreadRunner(client.ensure_alive)

    def ignore_interrupts(self) -> None:
        self._client.call_utility("ignore_interrupts")

    def wait_for_step(self) -> bool:
        """Return whether a step can be taken at once. Wait briefly, since others need a turn."""
        outputs = self._client.outputs_queue
        with outputs.not_empty:
            if outputs.not_empty.wait_for(lambda: outputs.queue, _WAIT_SECONDS):
                return True
        self._client.ensure_alive()
        return False

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class LocalCore:
    """A core in our process, which runs the model when it is stepped."""

    def __init__(self, client: InprocClient) -> None:
        self._core = client.engine_core
        self._is_broken = False
        self.runner: Runner = CallerRunner()

    def ignore_interrupts(self) -> None:
        interrupts.ignore_interrupts_in_workers(self._core)

    def wait_for_step(self) -> bool:
        if self._is_broken:
            raise EngineDeadError()
        return True

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """If the step in the `with` block fails, empty the core, or else mark it as dead."""
        scheduler = cast(Scheduler, self._core.scheduler)
        finished = scheduler.finished_req_ids
        try:
            yield
        except BaseException:
            self._is_broken = True
            _abort_everything(scheduler)
            scheduler.finished_req_ids |= finished  # The workers may not have heard of these.
            if self._core.batch_queue is not None:
                self._core.batch_queue.clear()
            self._core.deferred_step = None
            # The caches list what the step was going to compute.
            self._core.reset_encoder_cache()
            self._is_broken = not self._core.reset_prefix_cache()  # It fails if blocks have leaked.
            raise


def _abort_everything(scheduler: Scheduler) -> None:
    for request in scheduler.running:
        if request.is_finished() and request.request_id in scheduler.requests:
            request.status = RequestStatus.RUNNING  # The step ended it, but did not free it.
    scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    scheduler.running.clear()


def core_of(client: EngineCoreClient) -> RemoteCore | LocalCore:
    """Return the wrapper for a synchronous engine's client."""
    if isinstance(client, SyncMPClient):
        return RemoteCore(client)
    assert isinstance(client, InprocClient)
    return LocalCore(client)
