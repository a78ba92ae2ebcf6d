"""Every command and every end of an attempt, in every phase, through the API and the real store."""

import json
import re
import time
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import raytrain
from raytrain.archive.restoring import carry_on
from raytrain.control.assignments import Ending
from raytrain.control.runs.endings import end_attempt
from raytrain.store.attempts import Report
from raytrain.types.lifecycle import Phase, State, Trigger
from raytrain.types.runs import Outcome, Slot, YieldCause

# A dash is a refusal. The run has taken steps.
COMMANDS = """
                  pause             resume            stop              cancel    retry     restart
PREPARING         PAUSED            PREPARING         PREPARING_TO_STOP CANCELLED -         -
PREPARING_TO_STOP PREPARING_TO_STOP PREPARING_TO_STOP PREPARING_TO_STOP CANCELLED -         -
QUEUED            PAUSED            QUEUED            QUEUED_TO_STOP    CANCELLED -         -
QUEUED_TO_STOP    QUEUED_TO_STOP    QUEUED_TO_STOP    QUEUED_TO_STOP    CANCELLED -         -
RUNNING           PAUSING           RUNNING           STOPPING          CANCELLED -         PREPARING
PAUSING           PAUSING           RUNNING           STOPPING          CANCELLED -         PREPARING
STOPPING          STOPPING          STOPPING          STOPPING          CANCELLED -         PREPARING_TO_STOP
PAUSED            PAUSED            PREPARING         PREPARING_TO_STOP CANCELLED -         PREPARING
PAUSED_TO_STOP    PAUSED_TO_STOP    PREPARING_TO_STOP PREPARING_TO_STOP CANCELLED -         PREPARING_TO_STOP
SUCCEEDED         -                 -                 SUCCEEDED         SUCCEEDED PREPARING PREPARING
FAILED            -                 -                 FAILED            FAILED    PREPARING PREPARING
CANCELLED         -                 -                 CANCELLED         CANCELLED PREPARING PREPARING
STOPPED           -                 -                 STOPPED           STOPPED   PREPARING PREPARING
"""
OUTCOMES = """
              RUNNING   PAUSING   STOPPING       CANCELLED
finished      SUCCEEDED SUCCEEDED SUCCEEDED      CANCELLED
stopped       STOPPED   STOPPED   STOPPED        CANCELLED
yielded       QUEUED    PAUSED    QUEUED_TO_STOP CANCELLED
cancelled     QUEUED    PAUSED    QUEUED_TO_STOP CANCELLED
failed        FAILED    FAILED    FAILED         CANCELLED
lost          QUEUED    PAUSED    QUEUED_TO_STOP CANCELLED
interrupted   QUEUED    PAUSED    QUEUED_TO_STOP CANCELLED
out_of_memory QUEUED    PAUSED    QUEUED_TO_STOP CANCELLED
disk_full     PAUSED    PAUSED    PAUSED_TO_STOP CANCELLED
"""
# The way from a running run to each phase: commands in small letters, and outcomes in capitals.
PATHS = {
    "PREPARING": "pause YIELDED resume",
    "PREPARING_TO_STOP": "pause YIELDED stop",
    "QUEUED": "YIELDED",
    "QUEUED_TO_STOP": "YIELDED stop",
    "RUNNING": "",
    "PAUSING": "pause",
    "STOPPING": "stop",
    "PAUSED": "pause YIELDED",
    "PAUSED_TO_STOP": "stop DISK_FULL",
    "SUCCEEDED": "FINISHED",  # it has no model here, so it may be retried
    "FAILED": "FAILED",
    "CANCELLED": "cancel",
    "STOPPED": "stop STOPPED",
}
LAST_STEP = 20


def cells(table):
    columns, *rows = (line.split() for line in table.strip().splitlines())
    return {(row[0], column): cell for row in rows for column, cell in zip(columns, row[1:], strict=True)}


class Driver:
    """One run, with this in the place of the scheduler and the worker."""

    def __init__(self, api, home, store, values):
        self.api, self.home, self.store, self.reports = api, home, store, 0
        self.id = api.post("/runs", json={"spec": values}).json()["id"]

    @property
    def phase(self):
        return self.store.runs.phase(self.id)

    @property
    def shown(self):
        return self.store.views.get(self.id)

    def command(self, name):
        return self.api.post(f"/runs/{self.id}/{name}")

    def start(self, step=0):
        if self.phase.state is State.PREPARING:
            self.store.runs.transition(self.id, Trigger.READY, None)
        self.attempt = self.store.attempts.start(self.id, "worker", [Slot("node", 1)], "here")
        self.store.attempts.begin(self.attempt, step)

    def report(self, step, *records):
        self.reports += 1
        return self.store.attempts.report(self.attempt, Report(self.reports, step, self.reports, records))

    def end(self, outcome):
        end_attempt(self.home, self.store, self.attempt, Ending(outcome, "a cause"), time.time())

    def reach(self, phase):
        self.start()
        self.report(7)
        for word in PATHS[phase].split():
            self.end(Outcome[word]) if word.isupper() else self.command(word)
        assert self.phase is Phase[phase]
        return self


@pytest.fixture
def driver(api, home, store, values):
    return lambda: Driver(api, home, store, values)


def test_the_tables_here_name_every_phase_and_outcome():
    assert {phase for phase, _ in cells(COMMANDS)} == {phase.name for phase in Phase}
    assert {outcome for outcome, _ in cells(OUTCOMES)} == set(Outcome)


def test_what_each_command_does_in_each_phase_and_that_its_answer_says_what_comes_next(driver):
    found = {}
    for phase, command in cells(COMMANDS):
        answer = (run := driver().reach(phase)).command(command)
        found[phase, command] = run.phase.name if answer.is_success else "-"
        if answer.is_success:
            assert (answer.json()["state"], answer.json()["request"]) == run.phase.value
            assert bool(answer.json()["what_next"]) != run.phase.state.is_final
        else:
            assert answer.status_code == 409 and run.phase is Phase[phase]
    assert found == cells(COMMANDS)


def test_what_each_outcome_leads_to_in_each_phase(driver):
    found = {}
    for outcome, phase in cells(OUTCOMES):
        (run := driver().reach(phase)).end(Outcome(outcome))
        found[outcome, phase] = run.phase.name
    assert found == cells(OUTCOMES)


def test_a_run_that_is_stopped_before_its_first_step_is_cancelled_since_it_has_no_model(driver):
    answer = driver().command("stop").json()
    assert answer["state"] == "cancelled" and "no model" in answer["reason"]


def test_a_stop_keeps_the_runs_place_in_the_queue_and_its_reason(driver):
    run = driver().reach("QUEUED")
    assert run.command("stop").json()["queued_at"] == run.shown.created_at
    run.start(5)
    assert run.report(5).stop_at == 7
    run.end(Outcome.STOPPED)
    assert run.shown.reason == "it was asked to"


def test_scoring_a_step_that_was_logged_keeps_what_was_logged(driver, store):
    run = driver().reach("RUNNING")
    run.report(8, {"step": 8, "loss": 2.0})
    run.report(8, {"step": 8, "val_loss": 3.0})
    assert json.loads(store.curves.as_json(run.id)) == [{"step": 8, "loss": 2, "best_loss": 2, "val_loss": 3}]


def test_only_the_transition_writes_a_state_or_a_request():
    writes = re.compile(r"UPDATE runs SET[^\n]*\b(state|request) =")
    files = Path(raytrain.__file__).parent.rglob("*.py")
    assert {path.name for path in files if writes.search(path.read_text())} == {"runs.py", "migrations.py"}


@pytest.mark.long
def test_no_accepted_request_is_lost(driver, store):
    class Story(RuleBasedStateMachine):
        """Commands and faults in any order. Then the service works on in peace."""

        def __init__(self):
            super().__init__()
            self.run, self.wanted, self.asked_at = driver(), None, 0
            self.step = self.saved = 0
            self.scored = set()

        def attempt(self):
            return next(iter(store.attempts.open(self.run.id)), None)

        def is_training(self):
            return self.attempt() and self.attempt().is_current

        @rule(command=st.sampled_from(["pause", "resume", "stop", "stop", "cancel", "retry", "restart"]))
        def ask(self, command):
            before = self.run.shown
            if not self.run.command(command).is_success:
                return
            if before.state.is_final:
                self.wanted = None if command in ("retry", "restart") else self.wanted
            elif command == "cancel":
                self.wanted = "cancel"
            elif self.wanted != "stop":
                self.wanted, self.asked_at = command if command in ("pause", "stop") else None, before.step

        @rule()
        def schedule(self):
            if (attempt := self.attempt()) and not attempt.is_current:
                self.run.end(Outcome.CANCELLED)
            if self.run.phase.state in (State.PREPARING, State.QUEUED):
                self.step = self.saved
                self.run.start(self.step)
                self.scored = {step for step in self.scored if step <= self.step}

        @precondition(is_training)
        @rule(steps=st.integers(1, 4))
        def train_without_hearing_orders(self, steps):
            self.step = min(LAST_STEP - 1, self.step + steps) if self.step < LAST_STEP else self.step
            self.run.report(self.step)

        @precondition(is_training)
        @rule()
        def obey(self):
            orders = self.run.report(self.step)
            stops = orders.stop_at is not None and self.step >= orders.stop_at
            if stops or orders.yields or self.step == LAST_STEP:
                self.saved = self.step
                self.scored |= {self.step} if stops else set()
                self.run.end(
                    Outcome.STOPPED if stops else Outcome.YIELDED if orders.yields else Outcome.FINISHED
                )
            else:
                self.step += 1

        @precondition(is_training)
        @rule()
        def yield_before_hearing_more(self):
            store.attempts.ask_to_yield(self.run.id, YieldCause.PREEMPT, "preempted")
            self.run.report(self.step)
            self.saved = self.step
            self.run.end(Outcome.YIELDED)

        @precondition(is_training)
        @rule(cause=st.sampled_from(YieldCause))
        def ask_to_yield(self, cause):
            store.attempts.ask_to_yield(self.run.id, cause, cause)

        @precondition(is_training)
        @rule(outcome=st.sampled_from([Outcome.LOST, Outcome.INTERRUPTED, Outcome.DISK_FULL]))
        def break_off(self, outcome):
            store.runs.set_failures(self.run.id, 0)
            self.run.end(outcome)

        @rule()
        def restore_from_the_archive(self):
            carry_on(store, self.run.id)

        def teardown(self):
            while not (run := self.run.shown).state.is_final:
                if run.state is State.PAUSED and self.wanted == "pause":
                    return
                if run.state is State.PAUSED:
                    assert "space" in run.reason
                    self.run.command("resume")
                self.schedule()
                self.obey()
            if self.wanted == "stop" and run.state is State.CANCELLED:
                assert run.step == 0
            elif self.wanted == "stop":
                assert run.state is State.STOPPED
                assert self.asked_at <= run.step == self.saved and run.step in self.scored
            else:
                assert run.state == {"cancel": "cancelled", None: "succeeded"}[self.wanted]

    run_state_machine_as_test(Story, settings=settings(max_examples=150, stateful_step_count=20))
