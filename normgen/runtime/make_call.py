"""Picks the kind of call that runs a job."""

from collections.abc import Mapping

from normgen.runtime.arguments import Home
from normgen.runtime.call import Call, HostCall
from normgen.runtime.device_call import DeviceCall
from normgen.runtime.jobs import Job
from normgen.runtime.plans import Plans
from normgen.runtime.sharded_call import ShardedCall


def make_call(plans: Plans, job: Job, home: Home, given: Mapping[str, int], count: int) -> Call:
    kind = HostCall if home.device is None else DeviceCall
    if plans.sharding is not None:
        return ShardedCall(plans, job, home, given, count, kind)
    return kind(plans, job, home, given, count)
