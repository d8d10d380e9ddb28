"""The leader's loop: collect answers from slots, store them, and start what waits."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection

from stabgap.training.job import Job
from stabgap_service.db.database import Database, describe_fault, is_lasting, is_outage
from stabgap_service.dispatch.gpu_health import Gpu, GpuHealth
from stabgap_service.dispatch.plan import Plan, Shape, SlotView, plan, shape_of
from stabgap_service.store import halving, jobs, leader, queue
from stabgap_service.store.ingest import ingest
from stabgap_service.store.jobs import Claim, ClaimLostError
from stabgap_workers.actor import NumberedEvent, Placement, Reply
from stabgap_workers.actor_pool import ActorPool, Call, Handle, SlotLostError, SlotSilentError
from stabgap_workers.probe import GPU_FAULT, GpuProblem
from stabgap_workers.text import storable

log = logging.getLogger("stabgap.dispatcher")
_LISTEN_SECONDS = 0.25
_SCHEDULE_SECONDS = 0.2
_FULL_SLOWDOWN = 5
"""While runs hold every CPU, nothing can start, and what the dispatcher spends they lose."""
_SURVEY_SECONDS = 1.0
_HALVING_SECONDS = 1.0
_STRAYS_SECONDS = 10.0
_BEHIND_SECONDS = 2.0
_CREATION_BACKOFF_SECONDS = 5.0
_OUTAGE_PAUSE_SECONDS = 0.5
_BACK_SECONDS = 3.0


@dataclass
class SlotState:
    """What the dispatcher knows of one actor."""

    name: str
    handle: Handle
    shape: Shape
    node: str | None = None
    """Known once the actor is ready."""
    gpu: Gpu | None = None
    asked_node: str | None = None
    borrowed_cpus: int = 0
    """Those of its CPUs that Ray counts as a holding slot's."""
    holds_until: float | None = None
    """Set if its GPU is bad. It then runs nothing, and only keeps Ray from giving that GPU out."""
    call: Call | None = None
    silence: float = 0.0
    listened: float = field(default_factory=time.monotonic)
    idle_since: float = field(default_factory=time.monotonic)
    claim: Claim | None = None
    job: Job | None = None
    """Sent with each pull until the actor is seen to have it."""
    ran: frozenset[str | None] = frozenset()
    stored: int = 0
    beats: tuple[int, float] | None = None
    """The count of work done, and the actor's clock when it last changed."""

    def view(self) -> SlotView:
        if self.claim:
            return SlotView(self.name, self.shape, "busy", self.node, self.ran)
        if self.node is None:
            return SlotView(self.name, self.shape, "pending", self.asked_node, self.ran)
        if self.holds_until is None:
            return SlotView(self.name, self.shape, "idle", self.node, self.ran)
        is_over = time.monotonic() >= self.holds_until
        return SlotView(self.name, self.shape, "holding", self.node, hold_is_over=is_over)


class Dispatcher:
    """Keeps the actors of `pool` at work for as long as `holder` has the lease."""

    def __init__(self, database: Database, holder: str, pool: ActorPool) -> None:
        self.database, self.settings = database, database.settings
        self.holder, self.pool = holder, pool
        self.slots: dict[str, SlotState] = {}
        self.nodes: list[dict[str, Any]] = []
        self._workers: dict[str, bool] = {}
        self._health = GpuHealth()
        self._reported: object = None
        self._done: dict[str, float] = {}
        """When each chore was last done. One that is missing is due at once."""
        self._creates_from = 0.0
        self._creation_problem: str | None = None
        self._failed_at: float | None = None

    def tick(self) -> None:
        """Go once round the loop. An outage of the database is waited out."""
        try:
            self._listen()
            # Where nodes can join or leave, that is news however full the others are.
            if self._is_due("survey", _SURVEY_SECONDS, slows=not self.settings.cluster_can_grow):
                self._survey()
            if self._is_due("halving", _HALVING_SECONDS, slows=True):
                self._halve()
            if self._is_due("schedule", _SCHEDULE_SECONDS, slows=True):
                self._schedule()
        except Exception as error:
            if not is_outage(error):
                raise
            if self._failed_at is None:
                log.warning("%s; actors keep their events", describe_fault(error))
            self._failed_at = time.monotonic()
            time.sleep(_OUTAGE_PAUSE_SECONDS)
        # Not at the first success: a full disk still serves reads.
        if self._failed_at and time.monotonic() - self._failed_at > _BACK_SECONDS:
            log.info("the database is back")
            self._failed_at = None

    def stop(self, *, ray_ends: bool) -> None:
        """Requeue what runs if Ray ends with us; otherwise leave it for the next dispatcher."""
        self._listen()
        for slot in list(self.slots.values()):
            if slot.claim is None:
                self._end(slot)
        if not ray_ends:
            return
        with self.database.write() as conn:
            for held in jobs.running(conn):
                with suppress(ClaimLostError):
                    jobs.interrupt(conn, self.holder, held)

    def _is_due(self, chore: str, every: float, *, slows: bool = False) -> bool:
        """Tell whether to do a chore now. If it `slows`, it is rarer while runs hold every CPU."""
        slowdown = _FULL_SLOWDOWN if slows and self._is_full() else 1
        if chore in self._done and time.monotonic() < self._done[chore] + every * slowdown:
            return False
        self._done[chore] = time.monotonic()
        return True

    def _hasten(self, *chores: str) -> None:
        for chore in chores:
            self._done.pop(chore, None)

    def _survey(self) -> None:
        self._workers = self.pool.workers()
        self.nodes = [
            node | {"held_out": self._health.held_out(node["id"])} for node in self.pool.nodes()
        ]

    def _is_full(self) -> bool:
        held = sum(slot.shape.cpus for slot in self.slots.values() if slot.claim)
        return 0 < sum(node["cpus"] for node in self.nodes) <= held

    def _listen(self) -> None:
        for slot in self.slots.values():
            if slot.call is None and slot.node is None:
                slot.call = slot.handle.ready.remote()
            elif slot.call is None and slot.claim:
                slot.call = slot.handle.pull.remote(slot.claim.fence, slot.stored, slot.job)
        asked = [slot for slot in self.slots.values() if slot.call is not None]
        if not asked:
            time.sleep(0.05)
            return
        answered = self.pool.answered([slot.call for slot in asked], _LISTEN_SECONDS)
        for slot in asked:
            if slot.call in answered:
                self._hear(slot)
            elif slot.claim and self._silent(slot):
                self._lose(slot, "its worker stopped answering")

    def _silent(self, slot: SlotState) -> bool:
        """Tell whether an actor is overdue. Only the time that we spent listening counts."""
        slot.silence += min(time.monotonic() - slot.listened, 1.0)
        slot.listened = time.monotonic()
        return slot.silence > self.settings.heartbeat_seconds

    def _hear(self, slot: SlotState) -> None:
        call, slot.call = slot.call, None
        try:
            answer = self.pool.answer(call)
        except SlotSilentError:
            if slot.claim and self._silent(slot):
                self._lose(slot, "its worker stopped answering")
            time.sleep(0.01)
            return
        except SlotLostError as error:
            # When an allocation ends, its actors are seen to die before its node is.
            if slot.claim and self._workers.get(slot.node or "") and not self._silent(slot):
                time.sleep(0.01)
                return
            if slot.claim is None:
                self._creation_problem = f"a worker failed to start: {storable(str(error))}"
                self._creates_from = time.monotonic() + _CREATION_BACKOFF_SECONDS
                log.warning(self._creation_problem)
            self._lose(slot, f"its worker was lost ({storable(str(error))})")
            return
        slot.silence, slot.idle_since = 0.0, time.monotonic()
        if slot.node is None:
            self._place(slot, answer)
        elif answer is None:
            self._lose(slot, "its worker no longer has it")
        else:
            self._store(slot, answer)

    def _place(self, slot: SlotState, placement: Placement) -> None:
        """Take note of where a new slot is, and of what the probe of its GPU found."""
        slot.node, self._creation_problem = placement.node, None
        self._hasten("schedule", "survey")
        if placement.gpu is None:
            return
        slot.gpu, problem = Gpu(placement.node, placement.gpu), placement.gpu_problem
        if slot.claim:  # it was adopted, and its probe is long past
            return
        self._health.record(slot.gpu, problem)
        # With no GPU worth waiting for, the slot takes a run, which fails with the remedy.
        if problem and not self._health.none_supported(self.pool.nodes()):
            self._hold_out(slot, problem)

    def _hold_out(self, slot: SlotState, problem: GpuProblem) -> None:
        assert slot.gpu is not None
        log.warning("GPU %s of node %s is held out: %s", slot.gpu.name, slot.node, problem.reason)
        slot.holds_until = time.monotonic() + self.settings.hold_out_seconds

    def _store(self, slot: SlotState, reply: Reply) -> None:
        held, slot.job = slot.claim, None
        assert held is not None
        if slot.beats is None or slot.beats[0] != reply.beats:
            slot.beats = (reply.beats, reply.clock)
        if not reply.events:
            if reply.clock - slot.beats[1] > self.settings.stall_seconds:
                self._lose(slot, f"it made no progress for {self.settings.stall_seconds:g} s")
            return
        events = reply.events
        if self._is_gpus_fault(slot, events[-1]):
            if len(events) == 1:
                self._move_off_gpu(slot, GpuProblem(events[0][2]["reason"]))
                return
            events = events[:-1]  # the next pull brings the failure alone
        try:
            with self.database.write() as conn:
                stored, ended = ingest(conn, self.holder, held, events, self.settings)
        except ClaimLostError:
            self._hasten("schedule")  # which ends the slot, if we still lead
        except Exception as error:
            if is_outage(error):
                raise
            log.exception("an event could not be stored", extra={"run_id": held.run_id})
            cause = (
                describe_fault(error) if is_lasting(error) else repr(getattr(error, "orig", error))
            )
            reason = storable(f"an event could not be stored: {cause}")
            self._close(slot, lambda conn: jobs.fail(conn, self.holder, held, reason))
        else:
            slot.stored = stored  # only now, since the actor forgets what this acknowledges
            if ended:
                outcome = events[-1][1]
                log.info(
                    "attempt %s", outcome, extra={"run_id": held.run_id, "attempt": held.attempt}
                )
                slot.claim = None
                self._hasten("schedule")
                if outcome != "finished":
                    self._end(slot)

    def _is_gpus_fault(self, slot: SlotState, event: NumberedEvent) -> bool:
        """Tell whether an event is a failure that is put down to the slot's GPU, not its job."""
        _, kind, data = event
        if not (kind == "failed" and data.get("code") == GPU_FAULT and slot.claim and slot.gpu):
            return False
        return self._health.blames_gpu(slot.claim, slot.gpu, self.nodes)

    def _move_off_gpu(self, slot: SlotState, problem: GpuProblem) -> None:
        """Queue a slot's job again at no cost in retries, and hold out the GPU that failed it."""
        assert slot.claim is not None and slot.gpu is not None
        self._hasten("schedule", "survey")
        with suppress(ClaimLostError):
            with self.database.write() as conn:
                why = f"{problem.reason}; this is queued for another GPU"
                jobs.interrupt(conn, self.holder, slot.claim, why)
            slot.claim = None
            self._health.record(slot.gpu, problem)
            self._hold_out(slot, problem)

    def _lose(self, slot: SlotState, cause: str) -> None:
        if not (held := slot.claim):
            self._end(slot)
        elif self._workers.get(slot.node or "") is False:
            log.info("attempt interrupted: its worker left", extra={"run_id": held.run_id})
            why = "its worker left; this is queued for another"
            self._close(slot, lambda conn: jobs.interrupt(conn, self.holder, held, why))
        else:
            log.warning("attempt lost: %s", cause, extra={"run_id": held.run_id})
            self._close(slot, lambda conn: jobs.lose(conn, self.holder, held, cause, self.settings))

    def _close(self, slot: SlotState, record: Callable[[Connection], None]) -> None:
        """Record an attempt's end, then end its actor, which a replaced leader thus leaves be."""
        with suppress(ClaimLostError):
            with self.database.write() as conn:
                record(conn)
            self._end(slot)
        self._hasten("schedule")

    def _end(self, slot: SlotState) -> None:
        self.pool.end(slot.handle)
        del self.slots[slot.name]

    def _schedule(self) -> None:
        # Names before SQL: an actor made by a successor in between would look like a stray.
        names = self.pool.names() if self._is_due("strays", _STRAYS_SECONDS) else []
        with self.database.read() as conn:
            leads = leader.is_leader(conn, self.holder)
            claims = {held.actor: held for held in jobs.running(conn)}
            waiting = queue.waiting(conn, self._reach())
        if not leads:
            raise ClaimLostError
        self._reconcile(claims, names)
        views = [slot.view() for slot in self.slots.values()]
        most_pending = self.settings.max_pending if self.settings.cluster_can_grow else 0
        decided = plan(waiting, views, self.nodes, most_pending=most_pending)
        for name in decided.end:
            self._end(self.slots[name])
        for job, name in decided.start:
            self._start(job, self.slots[name])
        if time.monotonic() >= self._creates_from:
            for shape, node in decided.create:
                self._create(shape, node)
        self._report(decided)

    def _create(self, shape: Shape, node: str | None) -> None:
        """Ask for a slot. An actor cannot give its CPUs back, so a holding slot lends them."""
        slots = self.slots.values()
        unused = sum(slot.shape.cpus for slot in slots if slot.holds_until and slot.node == node)
        lent = sum(slot.borrowed_cpus for slot in slots if slot.asked_node == node)
        borrowed = max(0, min(shape.cpus, unused - lent))
        name, handle = self.pool.create(shape.cpus - borrowed, shape.gpus, node)
        self.slots[name] = SlotState(name, handle, shape, asked_node=node, borrowed_cpus=borrowed)

    def _halve(self) -> None:
        with self.database.read() as conn:
            waiting = halving.waiting(conn)
        for experiment_id in waiting:
            with self.database.write() as conn:
                if leader.is_leader(conn, self.holder):
                    halving.advance(conn, experiment_id)

    def _reach(self) -> int:
        """Return more than the jobs of one kind that could start, so that the last must wait."""
        return sum(int(node["cpus"]) for node in self.nodes) + self.settings.max_pending + 1

    def _reconcile(self, claims: dict[str, Claim], names: list[str]) -> None:
        """Make the slots agree with SQL."""
        for slot in list(self.slots.values()):
            unwanted = slot.claim is not None
            is_idle = slot.node and slot.holds_until is None
            rested = is_idle and time.monotonic() - slot.idle_since > self.settings.idle_seconds
            if slot.name not in claims and (unwanted or rested):
                self._end(slot)
        for name in set(names) - set(self.slots) - set(claims):
            if stray := self.pool.find(name):
                self.pool.end(stray)
        for name, held in claims.items():
            # A slot lacks its claim if the commit went through but its confirmation did not.
            if name not in self.slots or self.slots[name].claim != held:
                self._adopt(held)

    def _adopt(self, held: Claim) -> None:
        if (handle := self.pool.find(held.actor)) is None:
            with suppress(ClaimLostError), self.database.write() as conn:
                jobs.lose(
                    conn, self.holder, held, "its worker was gone at a restart", self.settings
                )
            return
        with self.database.read() as conn:
            if (state := jobs.position(conn, held)) is None:
                return
            job, code = jobs.describe(conn, self.database, held), jobs.code_of(conn, held)
        request, stored = state
        shape = shape_of(request, self.nodes)
        self.slots[held.actor] = SlotState(
            held.actor, handle, shape, claim=held, job=job, ran=frozenset([code]), stored=stored
        )
        log.info("adopted a running actor", extra={"run_id": held.run_id})

    def _start(self, job: queue.Waiting, slot: SlotState) -> None:
        with self.database.write() as conn:
            held = jobs.claim(conn, self.holder, job.table, job.id, slot.name, slot.shape.cpus)
            order = jobs.describe(conn, self.database, held) if held else None
        if held:
            slot.claim, slot.job, slot.stored, slot.beats, slot.silence = held, order, 0, None, 0.0
            slot.ran |= {job.code}
            log.info("attempt started", extra={"run_id": held.run_id, "attempt": held.attempt})

    def _report(self, decided: Plan) -> None:
        behind = decided.behind if self._is_due("behind", _BEHIND_SECONDS) else []
        busy = [slot for slot in self.slots.values() if slot.claim]
        nodes = [
            node
            | {"cpus_used": sum(s.shape.cpus for s in busy if s.node == node["id"])}
            | {"gpus_used": sum(s.shape.gpus for s in busy if s.node == node["id"])}
            for node in self.nodes
        ]
        if decided.reasons or behind or self._reported != (nodes, self._creation_problem):
            with self.database.write() as conn:
                queue.explain(conn, decided.reasons)
                queue.explain_behind(conn, behind)
                leader.report(conn, self.holder, nodes, self._creation_problem)
            self._reported = (nodes, self._creation_problem)
