import threading

import pytest

from fmfl_flower.simulation.lockstep import Lockstep


class Arithmetic:
    def __init__(self):
        self.batches = []

    def score(self, numbers):
        self.batches.append(("score", numbers))
        return [-number for number in numbers]

    def train(self, numbers):
        self.batches.append(("train", numbers))
        return [10 / number for number in numbers]


def test_handlers_that_take_different_paths_still_train_in_one_batch():
    worker = Arithmetic()
    lockstep = Lockstep(worker)

    def handle(number):
        if number == 3:
            return "declined"
        before = lockstep.score([number]) if number % 2 else []
        return before + lockstep.train([number, 2 * number])

    assert lockstep.map(handle, [1, 2, 3, 5]) == [[-1, 10, 5], [5, 2.5], "declined", [-5, 2, 1]]
    assert worker.batches == [("score", [1, 5]), ("train", [1, 2, 2, 4, 5, 10])]


@pytest.mark.parametrize("fails_in", ["trainer", "handler"])
def test_a_failure_reaches_the_caller_and_leaves_no_thread_parked(fails_in):
    lockstep, threads = Lockstep(Arithmetic()), []

    def handle(number):
        threads.append(threading.current_thread())
        return lockstep.train([number if fails_in == "trainer" else 1 / number])

    with pytest.raises(ZeroDivisionError):
        lockstep.map(handle, [1, 0, 2])
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


def test_an_interrupt_in_training_is_not_seen_as_a_fault_of_the_handlers():
    class Interrupted:
        def train(self, numbers):
            raise KeyboardInterrupt

    lockstep, threads, faults = Lockstep(Interrupted()), [], []

    def handle(number):
        threads.append(threading.current_thread())
        try:
            lockstep.train([number])
        except Exception as error:
            faults.append(error)

    with pytest.raises(KeyboardInterrupt):
        lockstep.map(handle, [1, 2])
    for thread in threads:
        thread.join(30)
    assert (len(threads), faults) == (2, [])
