"""Demonstrations: recording them, cloning them, and going on from a clone."""

import os
import signal
import warnings

import gymnasium
import minari
import numpy as np
import pytest
from safetensors.numpy import load_file

import troupe
from games import Corridor
from harness import QUICK, Folder, Process, evaluate, train, until

CLONE = "--algo bc --steps 30k"


def corridor_walks(episodes=12, length=12):
    """An expert's, as a user would save them."""
    places = np.tile(np.arange(length), episodes)
    ends = np.arange(1, episodes + 1) * length
    return {
        "observations": np.eye(32, dtype=np.float32)[places],
        "actions": Corridor.KEYS[places],
        "episode_ends": ends,
    }


def test_a_recording_is_cloned_with_no_environment_and_replays_in_the_real_one():
    train("--steps 60k", out="expert")
    Process("record expert --episodes 12 --out cart.npz --seed 3").ends()
    data = np.load("cart.npz")
    assert np.diff(data["episode_ends"], prepend=0).tolist() == evaluate("expert --episodes 12 --seed 3")["returns"]
    assert (troupe.load("expert").predict(data["observations"])[0] == data["actions"]).mean() > 0.999
    run = train(f"{CLONE} --data cart.npz --steps 100k")
    assert "1 of them" in run.process.err and "held-out loss" in run.process.out and "warning" not in run.process.err
    held = slice(*data["episode_ends"][8:10])
    chances = troupe.load("run").probabilities(data["observations"][held])
    loss = -np.log(np.take_along_axis(chances, data["actions"][held, None], 1)).mean()
    assert run.metrics[-1]["held_out_loss"] == pytest.approx(loss, rel=1e-3)
    assert evaluate("run --env CartPole-v1")["return_mean"] > 0.8 * evaluate("expert")["return_mean"]
    Process("eval run").errs(2, "no environment", "--env")


@pytest.mark.parametrize(
    ("env", "more"),
    [
        ("tasks:Sides --env-arg observation=nested --env-arg action=mixed", ""),
        ("tasks:Sides --env-arg observation=last --env-arg action=integers", ""),
        ("tasks:Sides", "--set network.encoder=encoders:Stateful"),
        ("tasks:Masked --env-arg source=info", "--set network.memory=gru"),
    ],
)
def test_any_space_is_recorded_and_cloned(env, more):
    train(f"--env {env} --steps 8k {QUICK}", out="expert")
    Process("record expert --episodes 200 --out data.npz").ends()
    run = train(f"{CLONE} --data data.npz --env {env} {more} --set eval.every=30k --set eval.episodes=50")
    assert run.metrics[-1]["eval_return_mean"] >= evaluate("expert --episodes 50")["return_mean"] - 0.1


def test_a_memory_is_carried_along_episodes_and_through_a_resume():
    """Only the first observation says which action to take."""
    sides = np.random.default_rng(0).integers(2, size=60)
    observations = np.zeros((60, 6, 32), np.float32)
    observations[np.arange(60), 0, sides] = 1
    np.savez(
        "cue", observations=observations.reshape(-1, 32), actions=sides.repeat(6), episode_ends=np.arange(1, 61) * 6
    )
    options = "--algo bc --data cue.npz --env games:Corridor --set train.lr_schedule=constant --set rollout.length=4"
    assert train(f"{options} --steps 20k", out="blind").summary["held_out_loss"] > 0.5
    whole = train(f"{options} --set network.memory=lstm --steps 20k", out="whole", np=3).summary
    train(f"{options} --set network.memory=lstm --steps 7k")
    assert train("--steps 20k").summary["weights_sha256"] == whole["weights_sha256"] and whole["held_out_loss"] < 0.05


def test_minaris_own_collection_is_read_by_id_and_by_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    env = minari.DataCollector(gymnasium.make("Pendulum-v1"))
    for seed in range(4):
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            observation, _, _, is_over, _ = env.step(1.5 * observation[:1])
    with warnings.catch_warnings(action="ignore"):
        env.create_dataset("test/swing-v0")
    runs = [
        train(f"{CLONE} --steps 100k --data {own}", out=own[0]) for own in ("test/swing-v0", "minari/test/swing-v0")
    ]
    assert runs[0].summary["weights_sha256"] == runs[1].summary["weights_sha256"]
    assert troupe.load(runs[0].path).predict(observation)[0] == pytest.approx(1.5 * observation[:1], abs=0.1)
    Process(f"train {CLONE} --data test/swing-v0 --env Acrobot-v1").errs(2, "observation space is Box", "(6,)")
    Process(f"train {CLONE} --data test/absent-v0").errs(2, "minari download test/absent-v0")


def test_files_as_people_save_them_give_the_weights_of_a_clean_one():
    clean = corridor_walks()
    seen, actions, ends = clean.values()
    longer = np.insert(seen, ends, 1, axis=0)
    np.savez("clean", **clean)
    np.savez_compressed(
        "doubles", **clean | {"observations": np.asfortranarray(seen, float), "actions": actions[:, None] * 1.0}
    )
    np.savez("longer", **clean | {"observations": longer, "rewards": np.zeros(len(actions))})
    np.savez("counted", **clean | {"observations": longer, "episode_ends": ends + np.arange(1, 13)})
    os.mkdir("halves")
    for half in "ab":
        np.savez(f"halves/{half}", **corridor_walks(6))
    names = ["clean.npz", "doubles.npz", "longer.npz", "counted.npz", "halves"]
    runs = [train(f"--algo bc --steps 2k --env games:Corridor --data {own}", out=f"{own}-run") for own in names]
    assert len({own.summary["weights_sha256"] for own in runs}) == 1


def spoil(name, row, value, dtype=float):
    def change(data):
        data[name] = data.get(name, np.ones((144, 4))).astype(dtype)
        data[name][row] = value

    return change


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        (lambda data: data.update(actoins=data.pop("actions")), ["no array `actions`", "did you mean `actoins`"]),
        (lambda data: data.update(observations=data["observations"][:100]), ["100 rows", "episode 8, step 4"]),
        (lambda data: data.update(observations=data["observations"][:, :5]), ["shape (5,)", "(32,)"]),
        (lambda data: data.update(episode_ends=data["episode_ends"] - 1), ["episode_ends", "end with 144"]),
        (spoil("observations", 30, np.nan), ["episode 2, step 6", "nan"]),
        (spoil("actions", 13, 4, int), ["episode 1, step 1", "has 4", "Discrete(4)"]),
        (spoil("actions", 143, 0.5), ["episode 11, step 11", "0.5"]),
        (spoil("action_masks", 25, 0), ["episode 2, step 1", "mask forbids"]),
    ],
)
def test_bad_demonstrations_are_refused_with_the_episode_and_step(change, parts):
    data = corridor_walks()
    change(data)
    np.savez("bad", **data)
    Process(f"train {CLONE} --data bad.npz --env games:Corridor --actors 1").errs(2, "bad.npz", *parts)
    assert not os.listdir("runs")


def test_a_file_with_no_spaces_needs_an_environment_and_a_cut_one_is_named():
    np.savez("walks", **corridor_walks())
    Process(f"train {CLONE} --data walks.npz").errs(2, "--env")
    os.truncate("walks.npz", 500)
    Process(f"train {CLONE} --data walks.npz").errs(2, "walks.npz", "cut off")
    Process(f"train {CLONE} --data nowhere.npz").errs(2, "no such file")


@pytest.mark.parametrize(
    "more", ["", "--algo impala --set network.shared=true", "--algo appo --set network.memory=gru"]
)
def test_rewards_carry_a_clone_past_where_they_lead_alone_and_the_policy_waits_for_its_critic(more):
    np.savez("walks", **corridor_walks())
    task, network = "--env games:Corridor-v0 --set rollout.length=32", more.partition(" --set")[2]
    train(
        f"--algo bc --data walks.npz {task} --steps 4k --set train.minibatches=16 {network and '--set' + network}",
        out="clone",
    )
    run = train(f"{task} --init-from clone --steps 40k {more} --set save.every=1k --set log.every=1k")
    clone, waiting = load_file("clone/policy.safetensors"), load_file("run/saved/step-000000003072.safetensors")
    moved = {name.split(".")[0] for name, own in clone.items() if (own != waiting[name]).any()}
    assert moved == {"value", "normalizer"} and "train.warmup" in run.process.err
    returns = [line["return_mean"] for line in run.metrics[3:]]
    assert min(returns) > 0.8 * returns[0] and returns[-1] > 0.95


def test_a_killed_clone_ends_with_the_weights_of_an_unbroken_one():
    np.savez("walks", **corridor_walks())
    options = "--algo bc --data walks.npz --env games:Corridor --steps 3M --set checkpoint.every=50ms"
    process, run = Process(f"train {options} --out run"), Folder().advances()
    until(lambda: run.checkpoints)
    os.kill(run.pid(0), signal.SIGKILL)
    process.ends().says("restarting it")
    assert run.summary["weights_sha256"] == train(options, out="unbroken").summary["weights_sha256"]
