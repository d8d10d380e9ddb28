"""Which job gets which slot. A pure function of the queue, the slots and the nodes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from stabgap.resource_limits import beside_a_gpu
from stabgap_service.reasons import Code, Reason
from stabgap_service.store.jobs import ResourceRequest
from stabgap_service.store.queue import Waiting

_SLACK = 1e-6
_NO_FREE_SLOT = Reason(Code.NO_FREE_SLOT, "waiting for a free slot")


class Shape(NamedTuple):
    cpus: int
    gpus: float


@dataclass(frozen=True)
class SlotView:
    name: str
    shape: Shape
    state: Literal["pending", "idle", "busy", "holding"]
    """A slot is `holding` while it keeps a bad GPU from others. Its CPUs count as free."""
    node: str | None
    """For a pending slot, the node that it was asked to take, if any."""
    ran: frozenset[str | None] = frozenset()
    """The stored code of its jobs so far. A process cannot unload any, so all have the same."""
    hold_is_over: bool = False

    def suits(self, job: Waiting, shape: Shape) -> bool:
        return self.shape == shape and self.ran <= {job.code}


@dataclass
class Plan:
    start: list[tuple[Waiting, str]] = field(default_factory=list)
    create: list[tuple[Shape, str | None]] = field(default_factory=list)
    end: list[str] = field(default_factory=list)
    reasons: list[tuple[Waiting, Reason]] = field(default_factory=list)
    """Those that have changed."""
    behind: list[tuple[Waiting, Reason]] = field(default_factory=list)
    """The last job seen of each long line, whose reason holds for all behind it."""


class _Room:
    """What a node has free. A share must fit within one GPU, so each is counted apart."""

    def __init__(self, node: dict[str, Any]) -> None:
        self.cpus, self.gpus = node["cpus"], [1.0] * node["gpus"]

    def fits(self, shape: Shape) -> bool:
        return self.cpus >= shape.cpus and max(self.gpus, default=0) >= shape.gpus - _SLACK

    def take(self, shape: Shape) -> None:
        self.cpus -= shape.cpus
        if shape.gpus and self.gpus:
            enough = [free for free in self.gpus if free >= shape.gpus - _SLACK]
            self.gpus[self.gpus.index(min(enough, default=max(self.gpus)))] -= shape.gpus


def shape_of(request: ResourceRequest, nodes: Sequence[dict[str, Any]]) -> Shape:
    """Settle `auto` by the machines and never by the load, as rows depend on threads."""
    gpus = float(any(node["gpus"] for node in nodes)) if request.gpus is None else request.gpus
    if not request.cpus_auto:
        return Shape(request.cpus, gpus)
    shares = [
        n["cpus"] * gpus / n["gpus"] if gpus else n["cpus"] for n in nodes if n["gpus"] >= gpus
    ]
    cpus = max(1, min(request.threads or request.cpus, int(max(shares, default=1))))
    if gpus and not request.threads:
        # The poorest node's share, so that no node's GPUs stand idle for want of CPUs.
        cpus = beside_a_gpu(cpus, min(shares, default=1))
    return Shape(cpus, gpus)


def plan(
    queue: Sequence[Waiting],
    slots: Sequence[SlotView],
    nodes: Sequence[dict[str, Any]],
    *,
    most_pending: int,
) -> Plan:
    """Walk the queue in order over the room that busy slots leave.

    The first job that does not fit reserves a node, so a stream of smaller ones cannot starve it.
    Up to `most_pending` actors of each shape, beyond the room, are the demand that Ray's
    autoscaler sees; it is 0 where the cluster cannot grow.
    """
    whole = {node["id"]: _Room(node) for node in nodes}
    free = {node["id"]: _Room(node) for node in nodes}
    for slot in slots:
        if slot.state == "busy" and slot.node in free:
            free[slot.node].take(slot.shape)
        elif slot.state == "holding" and slot.node in free:
            for rooms in (whole, free):  # no run's end frees it, so none may save up for it
                rooms[slot.node].take(Shape(0, slot.shape.gpus))
    idle = [slot for slot in slots if slot.state == "idle" and slot.node in free]
    result, wanted, demand = Plan(), list[tuple[Shape, str | None]](), Counter[Shape]()
    shapes = {request: shape_of(request, nodes) for request in {job.request for job in queue}}
    able = {s: [name for name, room in whole.items() if room.fits(s)] for s in set(shapes.values())}
    possible = {shape for shape in able if _fits_some_node(shape, nodes)}
    blocked: Shape | None = None
    reserved: set[Shape] = set()
    no_good_gpu = _no_good_gpu(slots, nodes)

    for job in queue:
        shape = shapes[job.request]
        warm = next((s for s in idle if s.suits(job, shape) and free[s.node].fits(shape)), None)
        if warm:
            idle.remove(warm)
            free[warm.node].take(shape)
            result.start.append((job, warm.name))
            continue
        if node := next((name for name in able[shape] if free[name].fits(shape)), None):
            free[node].take(shape)
            wanted.append((shape, node))
            reason = Reason(Code.STARTING, "waiting for a worker to start")
        elif able[shape]:
            blocked = blocked or shape
            if shape not in reserved:
                reserved.add(shape)
                nearest = max(able[shape], key=lambda name: (sum(free[name].gpus), free[name].cpus))
                free[nearest].take(shape)
            # A pending actor of another shape would snatch the room that is being saved up.
            demand[shape] += shape == blocked
            reason = _NO_FREE_SLOT
        elif shape in possible:  # once a GPU is no longer held out
            demand[shape] += 1
            reason = _NO_FREE_SLOT
        else:
            demand[shape] += 1
            reason = Reason(
                Code.FITS_NO_NODE, _fits_no_node(shape, nodes, elastic=most_pending > 0)
            )
        if no_good_gpu and shape.gpus and shape in possible:
            reason = no_good_gpu
        if reason.text != job.reason:
            result.reasons.append((job, reason))
        if job.last_seen:
            result.behind.append((job, reason))

    if wanted or blocked:  # their room is needed
        result.end += [slot.name for slot in idle]
    wanted += [(shape, None) for shape, n in demand.items() for _ in range(min(n, most_pending))]
    _supply(wanted, slots, result)
    return result


def _supply(
    wanted: Sequence[tuple[Shape, str | None]], slots: Sequence[SlotView], result: Plan
) -> None:
    """Create the wanted slots that are not on their way, and end those that are not needed."""
    pending = [slot for slot in slots if slot.state == "pending"]
    holding = [slot for slot in slots if slot.state == "holding"]
    held_nodes = {slot.node for slot in holding}
    for shape, node in wanted:
        coming = [slot for slot in pending if slot.shape == shape]
        if node in held_nodes:  # only a slot that was made for it can use the holders' CPUs
            coming = [slot for slot in coming if slot.node == node]
        if coming:
            pending.remove(coming[0])
        else:
            result.create.append((shape, node))
    result.end += [slot.name for slot in pending]
    # Ray gives out the first free GPU, so a hold lasts until new slots have got past the bad ones.
    filling = {node for _, node in wanted}
    result.end += [slot.name for slot in holding if slot.hold_is_over and slot.node not in filling]


def _no_good_gpu(slots: Sequence[SlotView], nodes: Sequence[dict[str, Any]]) -> Reason | None:
    """Give a bad GPU's problem as the reason for waiting, unless some GPU is at work."""
    states = {slot.state for slot in slots if slot.shape.gpus}
    if "busy" in states or "holding" not in states:
        return None
    for node in nodes:
        for held in node.get("held_out", ()):
            which = f"GPU {held['gpu']} of {node['host']}"
            text = f"waiting for a GPU that works; {which} is held out: {held['reason']}"
            return Reason(Code.GPU_FAULT, text)
    return None


def resource_warnings(
    asked: Iterable[Mapping[str, Any]], nodes: Sequence[dict[str, Any]], *, elastic: bool
) -> list[str]:
    """Say which of these `resources` sections of specs no node can satisfy at present."""
    if not nodes:  # no dispatcher has looked
        return []
    shapes = {
        Shape(
            1 if resources["cpus"] == "auto" else resources["cpus"],
            0 if resources["gpus"] == "auto" else resources["gpus"],
        )
        for resources in asked
    }
    until = " until a machine with one joins it" if elastic else " for ever"
    warnings = []
    for shape in sorted(shapes):
        if shape.gpus and not any(node["gpus"] for node in nodes):
            warnings.append(
                f"resources.gpus is {shape.gpus:g}, but the cluster has no GPU, so runs would "
                f"wait{until}. Set it to 0 or auto to train on the CPU."
            )
        elif not _fits_some_node(shape, nodes):
            why = _fits_no_node(shape, nodes, elastic=elastic)
            warnings.append(f"A run would wait, with the reason: {why}.")
    return list(dict.fromkeys(warnings))


def _fits_some_node(shape: Shape, nodes: Sequence[dict[str, Any]]) -> bool:
    return any(_Room(node).fits(shape) for node in nodes)


def _fits_no_node(shape: Shape, nodes: Sequence[dict[str, Any]], *, elastic: bool) -> str:
    most = [max((node[key] for node in nodes), default=0) for key in ("cpus", "gpus")]
    if not most[0]:
        return "no machine that can train has joined the cluster; start a worker"
    return (
        f"fits no node: it needs {shape.cpus} CPUs and {shape.gpus:g} GPUs, and nodes have at most "
        f"{most[0]} CPUs and {most[1]} GPUs; lower `resources`"
        + (", or wait for the cluster to grow" if elastic else "")
    )
