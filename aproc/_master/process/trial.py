"""The master's end of the helper that tries a generation's code apart from its workers."""

from time import monotonic

from aproc._master.core.tasks import wait_briefly
from aproc._master.process.generation import Generation
from aproc._master.process.template import start_error
from aproc._master.process.worker import Assignment, Worker
from aproc._wire import kinds
from aproc._wire.channel import Message
from aproc._wire.messages import Depth

_EXIT_HOOKS = 1.0  # seconds for the helper's exit hooks, once its work is done


async def run_trial(generation: Generation, depth: Depth) -> tuple[str | None, list[Message]]:
    """Returns the helper's warning and its reports. Raises StartError if the code fails."""
    name = generation.settings.name
    if not generation.template:
        raise start_error(name, "its template died")
    reports: list[Message] = []
    helper = Worker(generation, Assignment(kinds.TRIAL, depth=depth), lambda *_: None)
    helper.on_message = reports.append
    helper.fork()
    try:
        await helper.decided.wait()
        await wait_briefly(helper.gone, until=monotonic() + _EXIT_HOOKS)
    finally:
        # It must be gone before any worker starts, since it may hold a port or a lock.
        helper.kill("its work is over")
    await helper.gone.wait()
    if helper.life.was_ready:
        return helper.trouble, reports
    helper.show_output()
    assert helper.exit
    if (ending := helper.life.ending) and ending.reason:
        raise start_error(name, ending.reason, ending.trace, ending.code)
    how = helper.exit.reason if helper.exit.failed else "exited with code 0"
    raise start_error(name, f"the process {how} while it imported the app")
