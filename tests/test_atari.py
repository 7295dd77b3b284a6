"""The Atari wrapper's frames, against Gymnasium's and against a resize done the slow way."""

import ale_py
import gymnasium
import numpy as np
import pytest

import troupe
from harness import Process, train

gymnasium.register_envs(ale_py)


def area_mean(screen, size):
    """Blows the screen up to a multiple of `size`, and takes each block's mean."""
    height, width = screen.shape
    shorter = screen.astype(float).repeat(size, 0).reshape(size, height, width).mean(1)
    return shorter.repeat(size, 1).reshape(size, size, width).mean(2)


@pytest.fixture
def atari():
    return troupe.Atari


def game(name="Pong", **options):
    return gymnasium.make(f"ALE/{name}-v5", frameskip=1, obs_type="grayscale", disable_env_checker=True, **options)


@pytest.mark.parametrize(
    ("skip", "make"),
    [
        (4, game),
        (1, game),
        (4, lambda: game(max_episode_steps=150)),
        (3, lambda: game(max_num_frames_per_episode=100)),
        (4, lambda: gymnasium.wrappers.TransformReward(game(), lambda reward: reward + 1)),
    ],
)
def test_each_step_is_that_of_gymnasiums_preprocessing(atari, skip, make):
    ours, theirs = atari(make(), skip=skip), gymnasium.wrappers.AtariPreprocessing(make(), frame_skip=skip)
    results = [(env.reset(seed=3)[0], 0, False, False, {}) for env in (ours, theirs)]
    for step in range(200):
        (frames, *rest), (frame, *expected) = results
        assert abs(frames[-1].astype(int) - frame).max() <= 1 and rest == expected, step
        if any(expected[1:3]):
            break
        results = [env.step(step // 7 % 2 + 2) for env in (ours, theirs)]


def test_no_ops_press_nothing_in_a_game_that_has_no_such_action(atari):
    env, idle = atari(game("Backgammon", repeat_action_probability=0)), game("Backgammon", repeat_action_probability=0)
    assert "NOOP" not in env.unwrapped.get_action_meanings()
    env.reset(seed=1)
    idle.reset(seed=1)
    while idle.unwrapped.ale.getEpisodeFrameNumber() < env.ale.getEpisodeFrameNumber():
        idle.unwrapped.ale.act(ale_py.Action.NOOP)
    assert (env.ale.getRAM() == idle.unwrapped.ale.getRAM()).all()


@pytest.mark.parametrize(
    "options", [{"size": 84}, {"size": 37, "crop": (5, 200)}, {"size": 40, "crop": (34, 194), "contrast": 3}]
)
def test_a_frame_is_the_area_mean_of_the_last_two_screens(options, atari):
    env = atari(game(), **options)
    env.reset(seed=0)
    for step in range(40):
        frames = env.step(step // 5 % 2 + 2)[0]
    expected = area_mean(env.screens.max(0)[slice(*options.get("crop", (0, 210)))], options["size"])
    if "contrast" in options:
        expected = (3 * abs(expected - np.median(expected))).clip(0, 255)
        assert 0 < np.count_nonzero(frames[-1]) < 40
    assert abs(frames[-1] - expected).max() < 0.501 and (frames[-1] != frames[0]).any()


def test_the_small_preset_trains_and_a_crop_off_the_screen_is_named():
    options = "--env ALE/Pong-v5 --set preset=atari-small --envs 2 --steps 512 --actors 1"
    run = train(options)
    assert run.summary["status"] == "finished" and "40 × 40" in run.process.err
    wrappers = 'wrappers=[{ name = "troupe:Atari", crop = [34, 400] }]'
    Process(f"train {options} --set '{wrappers}' --out other").errs(None, "crop is [34, 400]", "from 0 to 210")


@pytest.mark.parametrize(("game", "is_cut"), [("Pong", False), ("Breakout", False), ("Freeway", True)])
def test_a_crop_that_hides_part_of_a_game_is_refused(game, is_cut):
    run = Process(f"train --env ALE/{game}-v5 --set preset=atari-small --envs 1 --steps 512 --actors 1")
    run.ends(2 if is_cut else 0)
    assert ("something moves outside rows 34 to 194" in run.err) == is_cut
