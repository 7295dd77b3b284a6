use std::process::Command;

use super::*;

/// The state before, the action, and what Gymnasium returned.
type Recorded = (State, f32, Vec<f32>, f64, bool, bool);
type Recording = (Vec<Recorded>, [Vec<f64>; 2], [Vec<Option<f64>>; 2]);

/// Returns how many episodes terminated, and how many met the time limit.
fn replay<T: Task>(name: &str) -> (usize, usize) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gymnasium_steps.py");
    let output = Command::new("python3").args([script, name]).output().unwrap();
    assert!(output.status.success(), "run this through `make test`\n{}", String::from_utf8_lossy(&output.stderr));
    let (steps, [lowest, highest], bounds): Recording = serde_json::from_slice(&output.stdout).unwrap();

    let Space::Box { low, high, .. } = T::spaces().observation else { panic!("{name} has a Box") };
    assert_eq!([low, high], bounds);
    let starts: Vec<State> = (0..2000).map(|seed| T::start(&mut Rng(seed))).collect();
    for (i, (lowest, highest)) in lowest.into_iter().zip(highest).enumerate() {
        let own = || starts.iter().map(|start| start[i]);
        let apart = (own().fold(f64::MAX, f64::min) - lowest).abs() + (own().fold(f64::MIN, f64::max) - highest).abs();
        assert!(apart <= 0.01 * (highest - lowest), "{name} starts elsewhere in dimension {i}");
    }

    let (mut env, mut endings) = (Classic::<T> { state: [0.0; 4], steps: 0, task: PhantomData }, (0, 0));
    for (at, (state, action, observation, reward, terminated, truncated)) in steps.into_iter().enumerate() {
        // Acrobot is chaotic, so the last bit of rounding would grow without this.
        env.state = state;
        let (step, mut row) = (env.step(&[action]).unwrap(), Vec::new());
        env.observe(&mut Observation(&mut row));
        let ours: Vec<f32> = bytemuck::pod_collect_to_vec(&row);
        assert!(
            ours.len() == observation.len() && ours.iter().zip(&observation).all(|(a, b)| (a - b).abs() < 1e-5),
            "{name} {at}: {ours:?}"
        );
        assert!((step.reward - reward).abs() < 1e-6, "{name} {at}");
        assert_eq!((step.terminated, step.truncated), (terminated, truncated), "{name} {at}");
        if terminated || truncated {
            endings = (endings.0 + usize::from(terminated), endings.1 + usize::from(truncated));
            env.reset(0).unwrap();
        }
    }
    endings
}

#[test]
fn each_task_matches_gymnasium_step_for_step_through_both_kinds_of_ending() {
    for endings in
        [replay::<CartPole>("CartPole-v1"), replay::<Acrobot>("Acrobot-v1"), replay::<MountainCar>("MountainCar-v0")]
    {
        assert!(endings.0 > 0 && endings.1 > 0, "{endings:?}");
    }
    assert_eq!(replay::<Pendulum>("Pendulum-v1"), (0, 8));
}
