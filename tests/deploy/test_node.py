from itertools import accumulate

from fmfl_flower.deploy import node, polling


def test_a_node_asks_often_after_a_reply_and_then_no_more_than_flower_does(monkeypatch):
    pauses = []
    monkeypatch.setattr(polling.time, "sleep", pauses.append)
    monkeypatch.setattr(polling.time, "monotonic", lambda: sum(pauses))
    pull = node.promptly(lambda *, run_id: run_id if sum(pauses) > 60 else None)

    assert pull(run_id=7) == 7

    asked_at = list(accumulate(pauses))
    assert sum(moment < 3 for moment in asked_at) >= 8
    assert {pause for pause, moment in zip(pauses, asked_at, strict=True) if moment > 15} == {3}
