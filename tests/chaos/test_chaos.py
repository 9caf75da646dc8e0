"""A whole service under load and seeded random faults. `nox -s chaos` is the long run."""

import itertools
import random
import signal
import time

import pytest
from faults import WEIGHTS, Faults, deal
from redis_setups import SentinelSetup
from service import HANG_LIMIT, Service
from traffic import Traffic

pytestmark = pytest.mark.slow


@pytest.fixture
def service(lab, needs):
    needs("redis-server")
    # Sentinel acts only when told to: by itself it could take a busy machine for a dead primary.
    with SentinelSetup(lab, down_after=3600) as cluster:
        yield Service(lab, cluster)


def check_reigns(lab, group):
    """No process of this group shows a sign of life once its successor has."""
    reigns = [pid for pid, _ in itertools.groupby(note.pid for note in lab.notes(group))]
    assert reigns and len(reigns) == len(set(reigns)), f"two of {group} ran at once: {reigns[:99]}"
    return f"{len(reigns)} of {group}, one at a time"


def test_the_default_run_deals_every_kind_of_fault():
    assert set(itertools.chain(*deal(random.Random(1), 12))) == set(WEIGHTS)


@pytest.mark.timeout(3600)  # its length is an option, and each wait has a limit of its own
def test_a_service_under_random_faults_keeps_its_promises(lab, service, pytestconfig):
    chance = random.Random(pytestconfig.getoption("seed"))
    bursts = deal(chance, pytestconfig.getoption("faults"))
    faults = Faults(service, chance)
    traffic = Traffic(service, faults)

    with traffic.flowing():
        try:
            for burst in bursts:
                for name in burst:
                    print(f"{time.strftime('%X')} ({time.monotonic():.3f}) {name}")
                    getattr(faults, name)()
                    time.sleep(chance.uniform(0, 0.3))
                faults.recover()
        except BaseException:
            faults.thaw()
            service.master.signal(signal.SIGQUIT)  # or clients would wait on for a stopped group
            raise
    traffic.wait_until_taken()
    assert service.master.stop(HANG_LIMIT) == 0
    assert not service.titles()

    print(
        traffic.check_requests(),
        traffic.check_items(),
        traffic.check_letters(),
        check_reigns(lab, "single"),
        check_reigns(lab, "program"),
        sep="\n",
    )
