from hypothesis import given, settings
from hypothesis import strategies as st

from stepwiser_jax.sampling.requests import Request
from stepwiser_jax.sampling.scheduler import Row, Scheduler, Setup, share_trunks

PAGE = 4
jobs = st.lists(
    st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=20), st.integers(1, 12)), max_size=25
)


@settings(max_examples=300)
@given(jobs=jobs, rows=st.integers(1, 6), pages=st.integers(10, 24), burst=st.integers(1, PAGE))
def test_every_rollout_reads_its_own_history_and_finishes_whatever_is_evicted(jobs, rows, pages, burst):
    """A model of the device: each place in the cache holds the whole sequence that produced it."""
    scheduler, cache, finished = Scheduler(rows, pages, PAGE), {}, []
    scheduler.waiting += [
        Row(Request((i,), prompt, most), 0, list(prompt)) for i, (prompt, most) in enumerate(jobs)
    ]
    while scheduler.waiting or scheduler.running:
        setup = Setup()
        scheduler.grow()
        while scheduler.waiting and len(scheduler.running) < rows and scheduler.admit(setup):
            pass
        assert scheduler.running
        for chain in setup.prefills:
            before = cache[chain[-2].slot, PAGE - 1] if len(chain) > 1 else ()
            cache |= {(chain[-1].slot, at): before + chain[-1].tokens[: at + 1] for at in range(PAGE)}
        cache |= {
            (to.slot, at): cache.get((source.slot, at)) for source, to in setup.copies for at in range(PAGE)
        }
        scheduler.settle(setup)
        for group in share_trunks(scheduler.running, 3):
            first = scheduler.running[group[0][0]]
            assert all(
                scheduler.running[i].pages[:n] == first.pages[:n] and n <= group[0][1] for i, n in group
            )
        for row in scheduler.running.copy():
            for _ in range(min(burst, row.budget)):
                places = [(row.pages[at // PAGE].slot, at % PAGE) for at in range(len(row.tokens))]
                cache[places[-1]] = tuple(row.tokens)
                assert [cache[place] for place in places] == [
                    tuple(row.tokens[: n + 1]) for n in range(len(places))
                ]
                row.tokens.append(sum(row.tokens) % 2)
                row.logprobs.append(0.0)
            if row.budget == 0:
                scheduler.retire(row)
                finished.append(row.request.id)
    assert sorted(finished) == [(index,) for index in range(len(jobs))]
    assert scheduler.pool.available == pages
