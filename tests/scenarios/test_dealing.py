"""Which images, under which transform, each scenario gives each task."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import rotate

import stabgap
from stabgap import DataError, SpecError, StabgapError
from stabgap.data.images.transforms import rotation
from stabgap.data.task_stream import prepare
from stabgap.resolve.runs import resolve_one
from support.tiny_runs import CPU, SCENARIOS, Run, tiny


def dealt(name, settings=None, **options):
    keys = {f"scenario.{key}": value for key, value in ({"name": name} | options).items()}
    spec = resolve_one(tiny(settings={"scenario.sizes": None} | keys | (settings or {})))
    return prepare(spec, Path(), CPU)


def inputs(images, indices):
    return torch.cat(list(images.in_order(indices)))


def sides(data, task):
    return inputs(data.train, data.train_of(task)), inputs(data.test, data.test_of(task))


def tasks(data):
    return range(1, len(data.layout.sizes) + 1)


def assert_each_image_is_in_one_task(data):
    assert sorted(np.concatenate(data.train_parts)) == list(range(240))


def test_no_angle_is_the_identity_and_90_degrees_a_quarter_turn():
    plain, data = dealt("class", tasks=1), dealt("domain", rotations=[0, 90])
    assert (data.layout.sizes, data.layout.homes, data.layout.shared_test) == ([10, 0], None, False)
    for before, same, turned in zip(sides(plain, 1), sides(data, 1), sides(data, 2), strict=True):
        assert same.equal(before)
        torch.testing.assert_close(turned, before.rot90(1, (2, 3)))


@pytest.mark.parametrize("angle", [10, 80, 160, -37.5])
def test_a_rotation_is_torchvisions(angle):
    images = torch.rand(2, 3, 28, 22)
    assert rotation(angle)(images).equal(rotate(images, angle))


def test_a_rotation_fills_with_black_under_any_normalisation():
    data = dealt("domain", {"data.mean": [0.3], "data.std": [0.1]}, rotations=[45])
    torch.testing.assert_close(sides(data, 1)[0][:, 0, 0, 0], torch.full((240,), -3.0))


def test_each_task_has_one_permutation_for_training_and_test_images():
    plain, data = dealt("class", tasks=1), dealt("domain", permutations=2)

    def columns(data, task):
        return [
            tuple(c) for c in (torch.cat(sides(data, task)).flatten(1).T * 1e3).round().tolist()
        ]

    before, first, second = columns(plain, 1), columns(data, 1), columns(data, 2)
    assert sorted(before) == sorted(first) == sorted(second)
    assert before != first != second


def test_a_mixed_batch_shows_each_image_under_its_own_tasks_transform():
    data = dealt("domain", rotations=[0, 90, 180])
    mixed = inputs(data.train, np.array([data.train_of(task)[5] for task in (3, 1, 2, 3)]))
    for image, turns in zip(mixed, (2, 0, 1, 2), strict=True):
        torch.testing.assert_close(image, mixed[1].rot90(turns, (1, 2)))


def test_a_corruption_is_of_every_image_of_its_task():
    plain, data = dealt("class", tasks=1), dealt("domain", corruptions=["contrast", "none"])
    for before, faint, same in zip(sides(plain, 1), sides(data, 1), sides(data, 2), strict=True):
        assert same.equal(before)
        assert (faint.std((1, 2, 3)) < before.std((1, 2, 3)) / 2).all()


def test_hashes_tell_transforms_apart():
    one, other = dealt("domain", rotations=[0, 40]), dealt("domain", rotations=[0, 50])
    assert one.content != other.content
    alike = [
        one.train.content_of(one.train_of(t)) == other.train.content_of(other.train_of(t))
        for t in (1, 2)
    ]
    assert alike == [True, False]


@pytest.fixture
def painted(own_registry):
    """An image's pixels are 100 × its domain + its class. `art` never trains on class 0."""

    def split(pairs):
        domains, labels = np.repeat(np.array(pairs), 3, axis=0).T
        pixels = np.tile((100 * domains + labels)[:, None, None, None], (1, 8, 8, 1))
        return stabgap.Split(pixels.astype(np.uint8), labels, domains=domains)

    @stabgap.register("painted")
    class Painted(stabgap.Dataset):
        class Config(stabgap.Dataset.Config):
            tested: list[int] = [0, 1]  # noqa: RUF012

        def load(self, path):
            train = split([(d, c) for d in (0, 1) for c in range(3) if (d, c) != (0, 0)])
            test = split([(d, c) for d in self.config.tested for c in range(3)])
            return stabgap.Source(list("abc"), train, test, domains=["art", "photo", "wild"])

    return {
        "data.name": "painted",
        "data.keep_overlap": True,
        "data.mean": [0],
        "data.std": [1 / 255],
        "model.backbone": "small",
    }


def shown(images, indices, names):
    values = inputs(images, indices)[:, 0, 0, 0].round().int().tolist()
    return {
        (value, names[label]) for value, label in zip(values, images.labels[indices], strict=True)
    }


def test_domains_come_in_the_order_named_and_keep_their_class_names(painted):
    data = dealt("domain", painted, domains=["art", "photo"])
    assert (data.class_names, data.layout.sizes) == (list("bca"), [2, 1])
    for images, of in ((data.train, data.train_of), (data.test, data.test_of)):
        assert shown(images, of(1), data.class_names) == {(1, "b"), (2, "c")}
        assert shown(images, of(2), data.class_names) == {(100, "a"), (101, "b"), (102, "c")}
    assert any("Task 1 is not tested on the classes a" in note for note in data.notes)
    assert dealt("domain", painted, domains="all").content == data.content


def test_domains_that_are_only_tested_serve_every_task(painted):
    data = dealt("domain", painted | {"data.tested": [2]}, domains=["photo", "art"])
    assert data.layout.shared_test
    assert shown(data.test, data.test_of(2), data.class_names) == {
        (200, "a"),
        (201, "b"),
        (202, "c"),
    }


def test_a_missing_domain_is_named(painted):
    with pytest.raises(SpecError, match=r"no domain named 'foto'.*photo"):
        dealt("domain", painted, domains=["foto"])
    with pytest.raises(DataError, match="digits has no domains"):
        dealt("domain", domains=["photo"])


def test_shares_are_disjoint_exhaustive_and_stratified():
    data = dealt("homogeneous", shares=[0.75, 0.25])
    assert_each_image_is_in_one_task(data)
    counts = [np.bincount(data.train.labels[part]).tolist() for part in data.train_parts]
    assert counts == [[18] * 10, [6] * 10]
    assert data.layout.shared_test
    assert len(data.test_of(2)) == 100


def test_cumulative_shares_train_on_the_union():
    plain, data = dealt("homogeneous", tasks=3), dealt("homogeneous", tasks=3, cumulative="yes")
    assert all(np.array_equal(data.train_of(t), plain.train_through(t)) for t in (1, 2, 3))


def test_a_share_too_small_for_a_class_is_refused():
    with pytest.raises(DataError, match="24 training images, which leaves none for task 2"):
        dealt("homogeneous", shares=[0.99, 0.01])


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(("seed", "count"), [(0, 2), (1, 5), (2, 9)])
def test_blurry_tasks_use_every_image_once_and_only_blurry_ones_stray(stochastic, seed, count):
    data = dealt("blurry", {"seeds": [seed]}, tasks=count, blur=0.5, stochastic=stochastic)
    assert_each_image_is_in_one_task(data)
    labels = data.train.labels
    strays = labels[data.layout.homes[labels] != data.train_tasks]
    assert 0 < len(strays) <= 60
    assert {data.class_names[label] for label in strays} <= set("56789")
    for task in tasks(data):
        assert set(data.test.labels[data.test_of(task)]) == set(
            np.flatnonzero(data.layout.homes == task)
        )
        assert set(labels[data.train_through(task)]) == set(range(sum(data.layout.sizes[:task])))


def test_fixed_blurry_tasks_are_even_and_stochastic_ones_are_not():
    fixed, drawn = (dealt("blurry", tasks=5, blur=0.5, stochastic=s) for s in (False, True))
    assert [len(part) for part in fixed.train_parts] == [48] * 5
    assert len({len(part) for part in drawn.train_parts}) > 2


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("options", [{"blur": 0}, {"disjoint": 1}])
def test_without_blur_the_tasks_are_disjoint(options, stochastic):
    assert dealt("blurry", tasks=3, stochastic=stochastic, **options).layout.split_by_class


def test_a_scenario_can_leave_classes_out():
    data = dealt("domain", rotations=[0, 90], class_order=["7", "2", "4"])
    assert (data.class_names, data.layout.sizes, len(data.train.labels)) == (
        list("724"),
        [3, 0],
        144,
    )


@pytest.mark.parametrize("selection", ["random", "first", "herding"])
def test_tasks_that_share_a_class_share_its_quota(selection):
    run = Run(settings=SCENARIOS["domain"] | {"memory.total": 60, "memory.selection": selection})
    held = [run.through(number).memory.indices for number in (1, 2, 3)]
    for number, exemplars in enumerate(held, 1):
        pairs = 10 * (run.data.train_tasks[exemplars] - 1) + run.data.train.labels[exemplars]
        assert np.bincount(pairs).tolist() == [6 // number] * 10 * number
    assert set(held[2]) - set(run.data.train_of(3)) < set(held[1])


def test_a_quota_below_the_number_of_tasks_leaves_no_task_out():
    run = Run(settings=SCENARIOS["domain"] | {"memory.per_class": 1}).through(3)
    assert set(run.data.train_tasks[run.memory.indices]) == {1, 2, 3}


def test_a_reservoir_holds_images_of_every_domain():
    run = Run("er", SCENARIOS["domain"] | {"memory.total": 30}).through(3)
    assert set(run.data.train_tasks[run.memory.indices]) == {1, 2, 3}


@pytest.mark.parametrize(
    ("parts", "said", "words"),
    [
        ([], {}, "must deal a stabgap.Part"),
        ([{"train": np.array([0, 240])}], {}, "positions from 0 to 239"),
        ([{"train": np.ones(3, bool)}], {}, "a mask of 240"),
        ([{"test": np.array([1, 1])}], {}, "list an image twice"),
        ([{}, {"train": []}], {}, "task 2 has no train images"),
        ([{}, {"test": np.arange(50)}], {}, "share some test images"),
        ([{}, {}], {"task_classes": "new"}, "only new classes"),
        ([{"transform": lambda x: x[:, :, :4]}], {}, "a tensor like the one"),
        ([{"transform": torch.rand_like}], {}, "two results"),
        ([{"corruption": "fog"}], {}, "no corruption named 'fog'"),
    ],
)
def test_a_plug_in_that_deals_wrongly_is_told_so(own_registry, parts, said, words):
    def deal(self, pool):
        return [stabgap.Part(**part) for part in parts]

    stabgap.register("wrong")(type("Wrong", (stabgap.Scenario,), said | {"deal": deal}))
    with pytest.raises(StabgapError, match=words):
        dealt("wrong")
