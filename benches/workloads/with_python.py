"""What the default costs: the image recipe and one small lambda, in processes or on threads."""

import functools
from collections.abc import Callable
from typing import Any

import feedline as fl
from harness import Contender, Epochs, Settings, Workload
from workloads import cached_images, images


def feedline(settings: Settings, **options: Any) -> Callable[[], Epochs]:
    data = fl.open(settings.images).map(fl.recipes.imagenet_train(images.SIZE))
    data = data.map(lambda sample: sample | {"label": sample["label"] + 1})

    def build() -> Epochs:
        loader = fl.Loader(data, images.BATCH, shuffle=True, output="torch", **options)
        return lambda: ((batch["image"], batch["label"]) for batch in loader)

    return build


WORKLOAD = Workload(
    "images-lambda",
    "the image training recipe on distinct copies of the files, and then one small lambda",
    functools.partial(cached_images.measure, later="warm"),
    [*cached_images.LATER[:2], cached_images.FIRST._replace(has_lead=True)],
    [
        Contender("Feedline", ("torch",), feedline),
        Contender("Feedline, threads", ("torch",), functools.partial(feedline, executor="thread")),
        Contender(
            "Feedline, kept workers",
            ("torch",),
            functools.partial(feedline, prefetch_next_epoch=True),
        ),
        cached_images.TUNED_TORCH,
    ],
    images.WORKLOAD.absence,
    cached_images.make_data,
)
