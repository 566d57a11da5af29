"""Weights that change during a run."""

import itertools
import random
from collections import Counter

import pytest

from tests.support import flat, numbered, take
from tuning import DataConfig

STAGES = [{"after_tokens": 200, "sampling": {"c": 2}}, {"after_tokens": 5e2, "sampling": {"a": 0, "b": 3, "c": 1}}]
SHARES = [{"a": 2 / 3, "b": 1 / 3}, {"a": 0.4, "b": 0.2, "c": 0.4}, {"b": 0.75, "c": 0.25}]


@pytest.fixture
def scheduled(quick, small_windows):
    sizes = {"a": (90, 1000, 2), "b": (20, 2000, 1), "c": (30, 3000, 0)}
    datasets = [
        {"data_paths": numbered(f"{name}.jsonl", count, first), "sampling": weight}
        for name, (count, first, weight) in sizes.items()
    ]
    return lambda **settings: quick(*datasets, **{"schedule": STAGES} | settings)


def name_of(row):
    return "abc"[row // 1000 - 1]


def by_stage(rows, starts=(200, 500)):
    tokens_before = itertools.accumulate((2 + row % 7 for row in rows), initial=0)
    stages = [[] for _ in range(len(starts) + 1)]
    for row, tokens in zip(rows, tokens_before, strict=False):
        stages[sum(tokens >= start for start in starts)].append(row)
    return stages


@pytest.mark.parametrize("streaming", [False, True])
def test_each_stage_has_its_shares_from_its_first_draw_on(scheduled, streaming):
    data = scheduled(streaming=streaming)
    stages = by_stage(flat(data.dataloader(1, epochs=None), 200))
    for rows, shares in zip(stages, SHARES, strict=True):
        assert set(map(name_of, rows)) == shares.keys()
        for count in range(1, len(rows)):
            counts = Counter(map(name_of, rows[:count]))
            assert all(abs(counts[name] - share * count) <= 1 for name, share in shares.items())

    reported = data.report(batch_size=4)["schedule"]
    starts = [0, len(stages[0]), len(stages[0]) + len(stages[1])]
    assert [stage["step"] for stage in reported] == pytest.approx([n // 4 + 1 for n in starts], abs=3 * streaming)
    assert [stage["estimated"] for stage in reported] == [False, streaming, streaming]
    for stage, shares in zip(reported, SHARES, strict=True):
        assert stage["shares"] == pytest.approx(dict.fromkeys("abc", 0) | shares)


def test_only_the_datasets_that_have_weight_count_towards_the_epoch(scheduled):
    rows = flat(scheduled().dataloader(1))
    assert len({row for row in rows if name_of(row) == "a"}) < 90
    assert sorted(row for row in rows if name_of(row) == "c") == list(range(3000, 3030))
    assert name_of(rows[-1]) == "c"
    assert len(scheduled().dataloader(1)) == len(rows) == scheduled().report()["epoch"]["examples"]


@pytest.mark.parametrize("seed", range(4))
def test_stops_on_any_topology_change_nothing(scheduled, seed, caplog):
    rng = random.Random(seed)
    settings = {"streaming": seed % 2 == 1, "packing": seed > 1, "max_seq_length": 16, "sampling_unit": "tokens"}
    whole = flat(scheduled(**settings).dataloader(1, epochs=None), 300)
    seen, state = [], None
    while len(seen) < 150:
        ranks, size, steps = rng.randint(1, 3), rng.randint(1, 3), rng.randint(1, 6)
        loaders = [scheduled(**settings).dataloader(size, "train", rank, ranks, epochs=None) for rank in range(ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        for step in zip(*(take(loader, steps) for loader in loaders), strict=True):
            seen += [row for batch in step for row in batch]
        state = loaders[0].state_dict()
    assert seen == whole[: len(seen)]
    assert "the mix has changed" not in caplog.text


def test_at_a_resume_the_configs_schedule_applies_at_the_stored_count(scheduled, caplog):
    flat(first := scheduled(schedule=[]).dataloader(1, epochs=None), 110)
    second = scheduled().dataloader(1, epochs=None)
    second.load_state_dict(first.state_dict())
    assert Counter(map(name_of, flat(second, 8))) == {"b": 6, "c": 2}
    assert "the mix has changed" in caplog.text


def test_the_tokens_of_a_dataset_that_has_left_the_mix_still_count(quick):
    def loader(weight):
        weights = {"a": weight, "b": 1, "c": 0}
        datasets = [
            {"data_paths": numbered(f"{n}.jsonl", 30, 1000 * (1 + "abc".index(n))), "sampling": w}
            for n, w in weights.items()
        ]
        return quick(*datasets, schedule={"after_tokens": 200, "sampling": {"b": 0, "c": 1}}).dataloader(1, epochs=None)

    rows = flat(first := loader(1), 30)
    (second := loader(0)).load_state_dict(first.state_dict())
    early, late = by_stage(rows + flat(second, 30), [200])
    assert ({*map(name_of, early)}, {*map(name_of, late)}) == ({"a", "b"}, {"c"})


def test_the_epoch_moves_from_the_first_draw_though_a_dataset_has_had_no_turn(quick):
    datasets = [{"data_paths": numbered(f"{n}.jsonl", 40, 1000 * n), "sampling": w} for n, w in [(1, 30), (2, 1)]]
    loader = quick(*datasets).dataloader(1)
    progress = [loader.progress for _ in itertools.islice(loader, 70)]
    assert 0 < progress[0] < progress[1]
    assert progress == sorted(progress)


@pytest.mark.parametrize(
    ("weights", "stages", "message"),
    [
        ([None, None], [(1, {"a": 1})], "Give each dataset that trains a `sampling`"),
        ([0, 0], [(1, {"a": 1})], "one of them more than 0"),
        ([1, 1], [(1, {"aa": 1})], "Did you mean 'a'"),
        ([1, 1], [(5, {"a": 2}), (5, {"a": 3})], "later than the one before"),
        ([1, 1], [(1, {"a": 0}), (2, {"b": 0})], "leaves no dataset with a weight"),
    ],
)
def test_a_schedule_that_cant_work_is_refused(weights, stages, message):
    datasets = [{"data_paths": name, "sampling": weight} for name, weight in zip("ab", weights, strict=True)]
    schedule = [{"after_tokens": tokens, "sampling": sampling} for tokens, sampling in stages]
    with pytest.raises(ValueError, match=message):
        DataConfig.model_validate({"dataprocessor": {"schedule": schedule}, "datasets": datasets})
