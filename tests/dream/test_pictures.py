import numpy as np

from worldmodel.trained.dream.comparison import Episode
from worldmodel.trained.dream.figures import calibration_figure, strip


def test_the_strip_gives_each_frames_action_and_rewards():
    episode = Episode(
        observed=1,
        actions=np.array([4, 0, 120]),
        real=np.zeros((3, 2)),
        imagined=np.zeros((2, 3, 2)),
        rewards=np.array([-1, 0, 1500.0]),
        imagined_rewards=np.array([[-0.001, 0.987], [9, 9]]),
    )
    axes = strip(np.zeros((3, 3, 4, 4, 3), np.uint8), episode).axes[0]
    columns = [label.get_text().split("\n") for label in axes.get_xticklabels()]
    assert columns == [["4", "-1", ""], ["0", "0", "0"], ["120", "1500", "0.99"]]


def test_of_calibration_points_that_touch_only_the_largest_is_labelled():
    points = [(0.0, 5), (0.01, 1200), (1.0, 7)]
    groups = {str(x): {"predicted": x, "real": x, "count": count} for x, count in points}
    axes = calibration_figure({"reward": groups}).axes[0]
    assert [text.get_text() for text in axes.texts] == ["1,200", "7"]
    assert len(axes.lines[0].get_xdata()) == 3
