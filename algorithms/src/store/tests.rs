use troupe_common::origin::Rules;
use troupe_common::space::{Dtype, Space, Spaces};
use troupe_common::trajectory::Trajectory;
use troupe_graph::Native;
use troupe_kernels::cpu::Cpu;
use troupe_policy::Network;

use super::*;

const LENGTH: usize = 3;

/// Each observation is a stack of two 4 × 4 frames and then a number, all of which say `100 × env + 10 × step`.
/// The stack's older frame is the step's before. `cut` is a step that is cut off, at an observation of 99.
fn trajectory(envs: std::ops::Range<usize>, cut: Option<usize>) -> Trajectory {
    let row = |name: u8| [&[name - 10; 16][..], &[name; 16], &f32::from(name).to_le_bytes()].concat();
    let names = |steps| (1..=steps).flat_map(|step| envs.clone().map(move |env| (100 * env + 10 * step) as u8));
    let steps = LENGTH * envs.len();
    Trajectory {
        observations: names(LENGTH + 1).flat_map(row).collect(),
        cut_observations: cut.into_iter().flat_map(|_| row(99)).collect(),
        actions: vec![0.0; steps],
        log_probs: vec![0.0; steps],
        rewards: names(LENGTH).map(f32::from).collect(),
        terminated: vec![0; steps],
        truncated: (0..steps).map(|at| u8::from(Some(at) == cut)).collect(),
        ..Trajectory::default()
    }
}

#[test]
fn each_step_lies_in_its_environments_run_and_leads_to_its_own_next_observation() -> Result<()> {
    let config = Config::from_toml(&format!("envs = 3\nrollout.length = {LENGTH}"), "")?;
    let image = Space::Box { dtype: Dtype::Uint8, shape: vec![2, 4, 4], low: vec![Some(0.0)], high: vec![Some(255.0)] };
    let spaces = Spaces::new(Space::Tuple { items: vec![image, Space::vector(&[0.0], &[1.0])] }, Space::discrete(2));
    let network = Arc::new(Network::new(&spaces, &config.network, Rules::NEWEST, &[])?);
    let mut plan = Plan::default();
    let store = Store::new(
        &mut plan,
        &Recipe::new(&config, network.clone(), 3),
        &config,
        &Policy::untrained(network.clone(), 0, false),
        Slots::plain(&config),
    );
    let mut engine = Native::new(Cpu::new(1)?, &plan)?;

    let groups = [(0..2, Some(1)), (2..3, None)].map(|(envs, cut)| {
        let mut own = trajectory(envs.clone(), cut);
        network.trajectory_shape(LENGTH).split(&mut own, envs.len()).unwrap();
        (envs, store.packer(engine.courier()).pack(&own).unwrap(), own)
    });
    let scaling = &Scaling::default();
    let batch = groups.each_ref().map(|(envs, packed, trajectory)| Rollout {
        slots: envs.clone(),
        is_restarted: false,
        scaling,
        trajectory,
        packed,
    });
    assert_eq!(store.fill(&mut engine, &batch)?.ends, 4);

    let read = |column, len| {
        let mut words = vec![0.0; len];
        engine.read(column, &mut words).map(|()| words)
    };
    let features = read(store.observations.features, 13)?;
    assert_eq!(features[..9], [10.0, 20.0, 30.0, 110.0, 120.0, 130.0, 210.0, 220.0, 230.0]);
    assert_eq!(read(store.rewards, 9)?, features[..9]);
    let next: Vec<f32> = read(store.next, 9)?.iter().map(|row| features[row.to_bits() as usize]).collect();
    assert_eq!(next, [20.0, 30.0, 40.0, 99.0, 130.0, 140.0, 220.0, 230.0, 240.0]);

    // Five frames for each environment, and two for the cut observation.
    let frames = read(store.observations.images[0].frames, 17 * 4)?;
    let shown = |number: &f32| f32::from(frames[4 * number.to_bits() as usize].to_le_bytes()[0]);
    let stacks: Vec<f32> = read(store.observations.images[0].stacks, 2 * 13)?.iter().map(shown).collect();
    assert_eq!(stacks, features.iter().flat_map(|&name| [name - 10.0, name]).collect::<Vec<_>>());
    Ok(())
}
