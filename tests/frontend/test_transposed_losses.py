"""A loss whose scores are transposed, so that the classes come second."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_raises_like_eager, check, leaf

import torchweft


def labels(*shape):
    return torch.randint(7, shape).where(torch.rand(shape) < 0.7, -100)


def test_every_setting_gives_what_eager_gives():
    weight = torch.rand(7)

    def case(loss, *shape, **settings):
        return lambda x, y: loss(x.movedim(-1, 1), y, **settings), leaf(*shape, 7), labels(*shape)

    check(
        [
            case(F.cross_entropy, 3, 5),
            case(F.cross_entropy, 3, 5, reduction="none", weight=weight),
            case(F.cross_entropy, 2, 3, 4, reduction="sum", label_smoothing=0.1),
            case(F.cross_entropy, 3, 1, weight=weight, label_smoothing=0.2),
            case(F.nll_loss, 2, 3, reduction="none"),
            (lambda x, y: F.cross_entropy(x[:, :-1].mT, y[:, 1:]), leaf(3, 5, 7), labels(3, 5)),
            (lambda x, y: F.cross_entropy(x.mT, y.softmax(1)), leaf(3, 5, 7), leaf(3, 7, 5)),
        ]
    )


def test_the_scores_stay_in_rows():
    loss = torchweft.compile(lambda x, y: F.cross_entropy(x.mT, y))
    loss(torch.randn(3, 5, 7), labels(3, 5))
    captured = str(torchweft.last_traces(loss)[0])
    assert "nll_loss_forward" in captured and "nll_loss2d" not in captured


def test_bad_labels_raise():
    def loss(x, y):
        return F.cross_entropy(x.mT, y)

    scores = torch.randn(3, 5, 7)
    assert_raises_like_eager(torchweft.compile(loss), loss, scores, torch.full((3, 5), 7))
    with pytest.raises(RuntimeError, match="size"):
        torchweft.compile(loss)(torch.randn(3, 6, 7), torch.zeros(3, 2, 3, dtype=torch.int64))
