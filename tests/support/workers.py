"""A program whose workers draw random numbers. It prints what each one drew, as JSON."""

import json
import multiprocessing
import sys

import pullback as pb

pb.manual_seed(1)  # A spawned worker runs this again.


def draw():
    return pb.randint(2**62, ()).item()


def work(results, number, seed):
    if seed is not None:
        pb.manual_seed(seed)
    results.put((number, draw()))


def epoch(context, seeds=(None, None)):
    results = context.SimpleQueue()
    workers = [context.Process(target=work, args=(results, *each)) for each in enumerate(seeds)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
    return [value for _, value in sorted(results.get() for _ in workers)]


if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    pb.manual_seed(2)
    drawn = {"first": epoch(context)}
    state = pb.get_rng_state()
    drawn |= {"second": epoch(context), "parent": draw()}
    pb.set_rng_state(state)
    drawn["resumed"] = epoch(context, [None])
    pb.manual_seed(3)
    drawn["reseeded"], drawn["seeded"] = epoch(context, [None, 2])
    print(json.dumps(drawn, separators=",:"))
