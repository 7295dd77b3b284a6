//! A new algorithm, added as `docs/architecture.md` says, trained in one process with the real rollouts.

mod objective;

use std::sync::Arc;

use anyhow::Result;
use troupe_actor::{Held, Players, rollout};
use troupe_algorithms::on_policy::OnPolicy;
use troupe_algorithms::{Algorithm, Clock, Rollout, Slots};
use troupe_common::config::Config;
use troupe_common::origin::Rules;
use troupe_envs::{Environments, Setup, Supplies};
use troupe_graph::Native;
use troupe_kernels::cpu::Cpu;
use troupe_policy::{MakeEngine, Network, Policy};

const SETTINGS: &str = "preset = 'none'
steps = 300_000
rollout.length = 8
train = { epochs = 1, minibatches = 1, lr = 0.002, lambda = 1.0, entropy = 0.0 }";

#[test]
fn a2c_learns_cartpole() -> Result<()> {
    let config = Config::from_toml(SETTINGS, "the settings")?;
    let supplies = Supplies { python: "unused".into(), registered: Vec::new() };
    let mut environments = Environments::load(&config, &supplies, Setup::default(), Arc::default()).unwrap();
    let mut held = Held::new(1, 0, (0..config.envs as u32).collect(), Vec::new())?;
    environments.open(&mut [&mut held.group]);

    let engine: MakeEngine = &|plan, _| Ok(Box::new(Native::new(Cpu::new(1)?, plan)?));
    let lineup = environments.lineup().unwrap().clone();
    let network = Arc::new(Network::new(lineup.spaces(0), &config.network, Rules::NEWEST, &[])?);
    let policy = Policy::untrained(network.clone(), config.seed, true);
    let mut players = Players::new(lineup, &[network], engine)?;
    let mut a2c = OnPolicy::new(&objective::A2c(&config.train), &config, policy, Slots::plain(&config), engine)?;
    let mut scores = Vec::new();
    for updates in 0..config.updates() {
        let scaling = &a2c.policy().scaling();
        players.newest[0].load(a2c.policy().parameters.get()?, scaling.clone())?;
        rollout::collect(&mut [&mut held], &mut environments, &mut players, &config, updates, &false.into())?;
        let trajectory = &held.finish(&mut environments).unwrap();
        scores.extend(trajectory.episodes.iter().map(|episode| episode.score));
        let packed = &a2c.packer().pack(trajectory)?;
        let [steps, steps_after] = [updates, updates + 1].map(|done| done * config.batch_steps() as u64);
        let rollout = Rollout { slots: 0..config.envs, is_restarted: false, scaling, trajectory, packed };
        a2c.update(&[rollout], Clock { updates, steps, steps_after })?;
    }
    let mean = |scores: &[f64]| scores.iter().sum::<f64>() / scores.len() as f64;
    assert!(mean(&scores[..50]) < 60.0 && mean(&scores[scores.len() - 50..]) > 400.0, "{scores:?}");
    Ok(())
}

#[test]
fn the_page_shows_this_objective() {
    let (_, code) = include_str!("objective.rs").split_once("pub struct").unwrap();
    assert!(include_str!("../../../docs/architecture.md").contains(code));
}
