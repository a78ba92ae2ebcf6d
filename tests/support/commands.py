"""Commands on a real service."""

from tests.support.service import eventually

UNTIL_TOLD = "until [ -e {0}.go ]; do sleep 0.1; done"


def sh(service, script, *options):
    return service.json("run", *options, "--", "sh", "-c", script)["id"]


def ended(service, run):
    return eventually(lambda: (current := service.client.show(run)).has_ended and current)


def begun(service, run):
    return service.until(run, lambda current: current.workers and current.state == "running")


def output(service, run):
    return [line.text for line in service.client.logs(run) if line.is_output]
