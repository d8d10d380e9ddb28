from support.runs import stored, undisturbed


def finishes_whole(service, run_id, gate, outcomes):
    """Open the gate; the run must succeed with the rows and weights of an undisturbed one."""
    gate.open()
    run = service.ended(run_id)
    assert [attempt["outcome"] for attempt in run["attempts"]] == outcomes, service.logs(run_id)
    assert stored(service, run_id) == undisturbed(gate.spec)
