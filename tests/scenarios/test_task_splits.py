"""Splits into tasks, class orders, and the held-out images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data import miniatures
from stabgap import SpecError
from stabgap.resolve.checks import outline
from stabgap.spec.split import class_order
from support.inputs import QUICK, failure, loaded, names, pixels, refusal, resolved, trained

LETTERS = list("abcdefghij")


def scenario(seed=0, **stated):
    return resolved({"data": {"path": "x"}, "scenario": stated, "seeds": [seed]})


@pytest.mark.parametrize(
    ("classes", "stated", "sizes"),
    [
        (100, {}, [20] * 5),
        (6, {}, [2, 2, 2]),
        (3, {}, [2, 1]),
        (2, {}, [2]),
        (10, {"tasks": 4}, [3, 3, 2, 2]),
        (100, {"tasks": 6, "first_task_classes": 50}, [50] + [10] * 5),
        (10, {"tasks": 3, "first_task_classes": 5}, [5, 3, 2]),
        (5, {"tasks": 4, "first_task_classes": 2}, [2, 1, 1, 1]),
        (100, {"sizes": [50, 25, 25]}, [50, 25, 25]),
        (100, {"tasks": 2, "classes": 10}, [5, 5]),
        (100, {"class_order": [7, 3, 9, 1]}, [2, 2]),
    ],
)
def test_classes_are_split_as_stated(classes, stated, sizes):
    assert outline(scenario(**stated), classes) == sizes


@given(st.integers(2, 300), st.integers(1, 299))
def test_an_uneven_split_gives_the_earlier_tasks_the_extra_class(classes, tasks):
    tasks = min(tasks, classes - 1)
    sizes = outline(scenario(tasks=tasks), classes)
    assert (len(sizes), sum(sizes)) == (tasks, classes)
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] - sizes[-1] <= 1


@pytest.mark.parametrize(
    ("stated", "field", "words"),
    [
        ({"sizes": [5, 4]}, "scenario.sizes", "add up to 9 but there are 10"),
        ({"sizes": [5, 5], "tasks": 3}, "scenario", "remove tasks"),
        ({"tasks": 10}, "scenario.tasks", "a first task of one class"),
        ({"first_task_classes": 10}, "scenario.first_task_classes", "lower it"),
        ({"classes": 11}, "scenario.classes", "exceeds the 10"),
        ({"stop_after_task": 6}, "scenario.stop_after_task", "there are 5 tasks"),
        ({"class_order": [1, 1]}, "scenario.class_order", "each once"),
        ({"class_order": [1, 10]}, "scenario.class_order", "use 0 to 9"),
    ],
)
def test_an_impossible_split_is_refused_at_submission(stated, field, words):
    named, message = refusal({"data": "digits", "scenario": stated})
    assert named == field
    assert words in message


def test_the_icarl_order_is_the_published_one():
    spec = scenario(seed=9, class_order="icarl")
    assert class_order(spec, [str(n) for n in range(100)])[:5] == [68, 56, 78, 8, 23]
    assert class_order(spec, [str(n) for n in range(1000)])[:4] == [54, 7, 894, 512]


def test_a_shuffled_order_follows_the_seed():
    first, again, other = (
        class_order(scenario(s, class_order="shuffled"), LETTERS) for s in (0, 0, 1)
    )
    assert first == again != other
    assert sorted(first) == sorted(other) == list(range(10))


def test_an_order_may_list_names_or_numbers():
    assert class_order(scenario(class_order=["j", 0, "c"]), LETTERS) == [9, 0, 2]


@pytest.mark.parametrize(
    ("order", "classes", "words"),
    [
        (["cat", "dgo"], ["cat", "dog"], "no class is named 'dgo'; did you mean dog?"),
        (["cat", 0], ["cat", "dog"], "each once"),
        ([2, 1], ["1", "2", "3"], "could be a position or the class named 2"),
    ],
)
def test_an_order_that_does_not_fit_the_classes_is_refused(order, classes, words):
    with pytest.raises(SpecError) as caught:
        class_order(scenario(class_order=order), classes)
    assert words in str(caught.value)


def test_labels_follow_the_order_and_left_out_classes_join_no_task(tmp_path):
    miniatures.split_folders(tmp_path, "abcd")
    data = loaded(tmp_path, {"path": "."}, scenario={"class_order": ["d", "a", "c"]})
    tints = np.array(miniatures.tints_of(pixels(data.train)))
    assert data.class_names == ["d", "a", "c"]
    assert [set(tints[data.train.of_classes(data.layout.classes_of(t))]) for t in (1, 2)] == [
        {3, 0},
        {2},
    ]


@pytest.fixture
def numbered(tmp_path):
    """Classes of 50 and 100 images, each image holding its own number."""
    images = np.arange(150, dtype=np.uint8)[:, None, None] * np.ones((4, 4), np.uint8)
    np.savez(tmp_path / "set.npz", x=images, y=np.arange(150) % 3 > 0)

    def parts(split="test", seed=0, **data):
        found = loaded(tmp_path, {"path": "set.npz"} | data, evaluation={"split": split}, seed=seed)
        return [
            pixels(split)[:, 0, 0, 0].astype(int).tolist() for split in (found.train, found.test)
        ]

    return parts


def test_held_out_shares_are_stratified_and_disjoint(numbered):
    train, test = numbered(test_fraction=0.2, validation=0.25)
    same, validation = numbered("validation", test_fraction=0.2, validation=0.25)
    assert train == same
    assert sorted(train + test + validation) == list(range(150))
    counts = [np.bincount(np.array(part) % 3 > 0).tolist() for part in (train, validation, test)]
    assert counts == [[30, 60], [10, 20], [10, 20]]


def test_held_out_images_depend_on_the_split_seed_and_not_the_runs(numbered):
    assert numbered(seed=0) == numbered(seed=1) != numbered(split_seed=1)
    assert numbered()[1] == numbered(validation=0.5, train_per_class=10)[1]


def test_per_class_limits_keep_the_first_images(numbered):
    def firsts(part, most):
        return sorted([n for n in part if n % 3 == 0][:most] + [n for n in part if n % 3][:most])

    train, test = numbered()
    assert numbered(train_per_class=4, test_per_class=2) == [firsts(train, 4), firsts(test, 2)]


def test_tuning_on_validation_needs_no_readable_test_image(tmp_path):
    miniatures.split_folders(tmp_path, "abcd", train=6, noise=20)
    for file in tmp_path.glob("test/*/*"):
        file.write_bytes(b"sealed")
    data = {"path": ".", "size": 8, "validation": 0.5}
    rows = trained(QUICK | {"data": data, "evaluation.split": "validation"}, tmp_path)
    final = [r for r in rows["confusion"] if (r["task"], r["classifier"]) == (2, "head")]
    assert sum(row["images"] for row in final) == 4 * 3


def test_a_val_folder_beside_test_is_the_validation_split(tmp_path):
    miniatures.class_folders(miniatures.split_folders(tmp_path) / "val", count=1)
    scored = [
        loaded(tmp_path, {"path": "."}, evaluation={"split": s}) for s in ("test", "validation")
    ]
    assert [names(data, data.test) for data in scored] == [list("aabb"), list("ab")]


def test_validation_needs_a_source(tmp_path):
    miniatures.split_folders(tmp_path)
    assert "set data.validation" in failure(
        tmp_path, {"path": "."}, evaluation={"split": "validation"}
    )
