from dataclasses import replace
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from stabgap_service.dispatch.plan import Shape, SlotView, plan, resource_warnings, shape_of
from stabgap_service.store.jobs import ResourceRequest
from stabgap_service.store.queue import Waiting
from stabgap_service.tables import runs


def node(cpus, gpus=0, name="a"):
    return {"id": name, "cpus": cpus, "gpus": gpus}


def queue_of(*shapes):
    return [
        Waiting(runs, n, ResourceRequest(c, False, g, None), None)
        for n, (c, g) in enumerate(shapes)
    ]


def slot(name, state, cpus=1, gpus=0):
    return SlotView(name, Shape(cpus, gpus), state, None if state == "pending" else "a")


def test_a_warm_slot_is_used_before_a_new_one_is_made():
    decided = plan(queue_of((1, 0), (1, 0)), [slot("warm", "idle")], [node(2)], most_pending=0)
    assert [(job.id, name) for job, name in decided.start] == [(0, "warm")]
    assert decided.create == [(Shape(1, 0), "a")]


def test_a_slot_keeps_to_the_code_of_its_first_job():
    (plain,) = queue_of((1, 0))
    for ran, wanted in product(([], [None], ["old"]), (None, "old", "new")):
        idle = replace(slot("warm", "idle"), ran=frozenset(ran))
        decided = plan([replace(plain, code=wanted)], [idle], [node(1)], most_pending=0)
        assert bool(decided.start) == (ran in ([], [wanted]))
        assert decided.end == ([] if decided.start else ["warm"])


def test_small_runs_do_not_starve_an_earlier_large_one():
    waiting = queue_of((2, 0), (1, 0), (1, 0))
    decided = plan(waiting, [slot("x", "busy"), slot("y", "idle")], [node(2)], most_pending=0)
    assert (decided.start, decided.create, decided.end) == ([], [], ["y"])
    assert plan(waiting, [], [node(2)], most_pending=0).create == [(Shape(2, 0), "a")]


def test_a_reservation_leaves_other_nodes_working():
    nodes = [node(2), node(1, name="b")]
    decided = plan(queue_of((2, 0), (1, 0)), [slot("x", "busy")], nodes, most_pending=0)
    assert decided.create == [(Shape(1, 0), "b")]


def test_shares_of_a_gpu_must_fit_within_one():
    decided = plan(queue_of(*[(1, 0.6)] * 3), [], [node(8, 2)], most_pending=0)
    assert len(decided.create) == 2


def test_demand_on_an_empty_cluster_is_bounded_and_withdrawn():
    decided = plan(queue_of(*[(1, 1)] * 100), [], [], most_pending=16)
    assert decided.create == [(Shape(1, 1), None)] * 16
    assert plan([], [slot("x", "pending")], [], most_pending=16).end == ["x"]


def test_a_hold_lasts_until_new_slots_have_got_past_the_bad_gpu():
    holder = replace(slot("holder", "holding", cpus=4, gpus=1), hold_is_over=True)
    decided = plan(queue_of((4, 1)), [holder], [node(4, 2)], most_pending=0)
    assert (decided.create, decided.end) == ([(Shape(4, 1), "a")], [])
    assert plan(queue_of((4, 1)), [holder], [node(4, 1)], most_pending=0).end == ["holder"]


def test_a_slot_that_waits_for_the_autoscaler_does_not_stand_in_beside_a_holder():
    slots = [slot("holder", "holding", cpus=4, gpus=1), slot("demand", "pending", cpus=4, gpus=1)]
    decided = plan(queue_of((4, 1), (4, 1)), slots, [node(4, 2)], most_pending=16)
    assert (decided.create, decided.end) == ([(Shape(4, 1), "a")], [])


def test_a_check_warns_of_resources_that_no_node_has():
    def warnings(nodes, cpus="auto", gpus="auto", elastic=False):
        return " ".join(resource_warnings([{"cpus": cpus, "gpus": gpus}], nodes, elastic=elastic))

    assert warnings([node(2)]) == warnings([node(2, 1)], gpus=0.5) == warnings([], gpus=1) == ""
    assert "has no GPU, so runs would wait for ever" in warnings([node(2)], gpus=1)
    assert "until a machine with one joins" in warnings([node(2)], gpus=1, elastic=True)
    assert "it needs 3 CPUs" in warnings([node(2, 1)], cpus=3, gpus=1)


def test_auto_follows_the_machines_and_a_retry_keeps_its_threads():
    auto = ResourceRequest(4, True, None, None)
    assert shape_of(auto, [node(2)]) == (2, 0)
    assert shape_of(auto, [node(64)]) == (4, 0)
    assert shape_of(auto, [node(16, 8)]) == (2, 1)
    assert shape_of(ResourceRequest(4, True, None, 2), [node(64)]) == (2, 0)


def test_a_run_on_a_gpu_gets_its_share_of_the_cpus():
    auto = ResourceRequest(4, True, None, None)
    assert shape_of(auto, [node(48, 4), node(8, name="b")]) == (12, 1)
    assert shape_of(auto, [node(128, 1)]) == (16, 1)
    assert shape_of(auto, [node(64, 1), node(48, 8, name="b")]) == (6, 1)
    assert shape_of(ResourceRequest(1, True, 0.25, None), [node(48, 4)]) == (3, 0.25)
    assert shape_of(ResourceRequest(4, True, None, 4), [node(48, 4)]) == (4, 1)
    assert shape_of(ResourceRequest(2, False, 1, None), [node(48, 4)]) == (2, 1)


@given(
    st.lists(st.tuples(st.integers(1, 5), st.sampled_from([0, 0.25, 0.5, 1])), max_size=20),
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 2)), max_size=3),
)
def test_no_node_is_overfilled_and_every_job_has_a_reason(shapes, sizes):
    nodes = [node(*size, name=str(n)) for n, size in enumerate(sizes)]
    decided = plan(queue_of(*shapes), [], nodes, most_pending=0)
    for machine in nodes:
        placed = [shape for shape, where in decided.create if where == machine["id"]]
        assert sum(shape.cpus for shape in placed) <= machine["cpus"]
        assert sum(shape.gpus for shape in placed) <= machine["gpus"]
    assert len(decided.reasons) == len(shapes)
