//! Holding one engine to another, over a whole update on made-up rollouts. A GPU passes this before a run trusts it.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use troupe_common::config::Config;
use troupe_common::origin::Rules;
use troupe_common::parts::Parts;
use troupe_common::seed::{Purpose, Rng};
use troupe_common::space::{Dtype, Leaf, Space, Spaces};
use troupe_common::trajectory::{Episode, GroupId, Trajectory};
use troupe_graph::Later;
use troupe_policy::{Acting, MakeEngine, Manner, Network, Policy};
use troupe_recipe::{Declare, Recipe};

use crate::{Clock, Rollout, Slots, Trainer};

/// A policy, and a batch that it might have collected.
pub struct Trial {
    pub config: Config,
    pub policy: Policy,
    declare: Arc<Declare>,
    /// One for each group.
    pub trajectories: Vec<Trajectory>,
}

/// What an update gave, by name.
#[derive(PartialEq)]
pub struct Findings(pub Vec<(&'static str, Vec<f32>)>);

fn observation(leaves: &[Leaf], rng: &mut Rng, row: &mut Vec<u8>) {
    for leaf in leaves {
        let (starts, counts) = leaf.choices();
        for i in 0..leaf.elements() {
            match leaf.dtype {
                _ if !counts.is_empty() => row.extend((starts[i] + rng.below(counts[i]) as i64).to_le_bytes()),
                Dtype::Float32 => row.extend(rng.normal().to_le_bytes()),
                Dtype::Float64 => row.extend(f64::from(rng.normal()).to_le_bytes()),
                Dtype::Uint8 => row.push(rng.next_u64() as u8),
                other => row.extend(&(rng.below(2) as u64).to_le_bytes()[..other.size()]),
            }
        }
    }
}

/// Its actions are the policy's, and its log-probabilities a little off, as an actor's with older weights would be.
fn trajectory(acting: &mut Acting, envs: usize, length: usize, rng: &mut Rng) -> Result<Trajectory> {
    let network = acting.network.clone();
    let leaves = network.spaces.leaves();
    let mut states: Vec<f32> = (0..envs * network.state_width()).map(|_| rng.unit() - 0.5).collect();
    let mut t = Trajectory { first_states: states.clone(), ..Trajectory::default() };
    let mut rows = Vec::new();
    let mut cut_rows = Vec::new();
    for _ in 0..length {
        let (first_byte, first_flag) = (rows.len(), t.masks.len());
        for _ in 0..envs {
            observation(&leaves, rng, &mut rows);
            for n in network.actions.choices().filter(|_| network.spaces.masked) {
                let legal = rng.below(n);
                t.masks.extend((0..n).map(|value| u8::from(value == legal || rng.unit() < 0.6)));
            }
        }
        acting.add(&rows[first_byte..], &t.masks[first_flag..], &states, |_| Rng(rng.next_u64()));
        states.clear();
        for decision in acting.decide(Manner::Sampled)? {
            let [terminated, truncated] = [(); 2].map(|()| rng.unit() < 0.12);
            t.actions.extend(decision.action);
            t.log_probs.push(decision.log_prob + 0.2 * rng.normal());
            t.rewards.push(rng.normal());
            t.infos.extend(network.behaviour.extras.infos.iter().map(|_| rng.unit()));
            t.terminated.push(terminated.into());
            t.truncated.push(truncated.into());
            t.episodes.extend((terminated || truncated).then(Episode::default));
            if truncated && !terminated {
                observation(&leaves, rng, &mut cut_rows);
                t.cut_states.extend(decision.state);
            }
            states.extend(decision.state.iter().map(|&x| if terminated || truncated { 0.0 } else { x }));
        }
    }
    (0..envs).for_each(|_| observation(&leaves, rng, &mut rows));
    Ok(Trajectory { observations: rows.into(), cut_observations: cut_rows.into(), last_states: states, ..t })
}

fn recipe(declare: &Declare, config: &Config, network: Arc<Network>) -> Result<Recipe> {
    let mut recipe = Recipe::new(config, network, config.envs);
    declare(&mut recipe).and_then(|()| recipe.finish()).map(|()| recipe)
}

impl Trial {
    pub fn new(spaces: &Spaces, config: Config, acting_engine: MakeEngine) -> Result<Self> {
        let declare = crate::built_in(&config.algo).context("a trial is of a built-in algorithm")?;
        Self::of(Arc::new(declare), spaces, config, acting_engine)
    }

    pub fn of(declare: Arc<Declare>, spaces: &Spaces, config: Config, acting_engine: MakeEngine) -> Result<Self> {
        let network = Arc::new(Network::of(&config, None, spaces, Rules::NEWEST, &[])?);
        let network = recipe(&*declare, &config, network)?.network;
        let shape = network.trajectory_shape(config.rollout.length);
        let mut rng = Rng::at(config.seed, Purpose::Check, &[]);
        let mut policy = Policy::untrained(network, config.seed, config.normalize.observations);
        policy.parameters = Later::now(policy.parameters.get()?.iter().map(|x| x + 0.05 * rng.normal()).collect());
        if let Some(moments) = &mut policy.observations {
            moments.mean.fill_with(|| rng.between(-0.5, 0.5));
            moments.variance.fill_with(|| rng.between(0.5, 2.0));
        }
        let mut acting = policy.acting(acting_engine)?;
        let mut trajectories = Vec::new();
        for group in (0..config.groups().count()).map(GroupId) {
            let envs = config.groups().members(group).len();
            let mut own = trajectory(&mut acting, envs, shape.length, &mut rng)?;
            shape.split(&mut own, envs).and_then(|()| shape.check(&own, envs))?;
            trajectories.push(own);
        }
        Ok(Self { config, policy, declare, trajectories })
    }

    /// Gives some slots fewer steps than others.
    pub fn open_gaps(&mut self) {
        let mut rng = Rng::at(self.config.seed, Purpose::Check, &[1]);
        let length = self.config.rollout.length;
        for t in &mut self.trajectories {
            let slots = t.rewards.len() / length;
            let last_end =
                |slot: usize| (0..length).rfind(|step| t.ends(step * slots + slot)).map_or(0, |step| step + 1);
            t.counts = (0..slots).map(|slot| last_end(slot).max(rng.below(length + 1)) as u32).collect();
        }
    }

    pub fn slots(&self) -> Slots {
        Slots { has_gaps: !self.trajectories[0].counts.is_empty(), ..Slots::plain(&self.config) }
    }

    pub fn trainer(&self, engine: MakeEngine) -> Result<Trainer> {
        let recipe = recipe(&*self.declare, &self.config, self.policy.network.clone())?;
        Trainer::new(recipe, &self.config, self.policy.clone(), self.slots(), engine, false)
    }

    /// Runs one update of this trial's trainer.
    pub fn update(&self, algorithm: &mut Trainer) -> Result<Findings> {
        let packer = algorithm.packer();
        let packed = self.trajectories.iter().map(|own| packer.pack(own)).collect::<Result<Vec<_>>>()?;
        let scaling = &self.policy.scaling();
        let rollout = |(group, (trajectory, packed))| Rollout {
            slots: self.config.groups().members(GroupId(group)),
            is_restarted: false,
            scaling,
            trajectory,
            packed,
        };
        let batch: Vec<Rollout> = self.trajectories.iter().zip(&packed).enumerate().map(rollout).collect();
        let metrics =
            algorithm.update(&batch, Clock { steps_after: self.config.batch_steps() as u64, ..Clock::default() })?;
        let mut parts = Parts::default();
        algorithm.save(&mut parts)?;
        let [before, after] = [self.policy.clone(), algorithm.policy()].map(|policy| policy.parameters);
        let len = self.policy.network.len();
        Ok(Findings(vec![
            ("metric", metrics.0.iter().map(|(_, value)| if value.is_nan() { 0.0 } else { *value as f32 }).collect()),
            ("mean gradient", parts.floats("adam.0", len)?),
            ("squared gradient", parts.floats("adam.1", len)?),
            (
                "change of weight",
                after.get()?.iter().zip(before.get()?).map(|(after, before)| after - before).collect(),
            ),
        ]))
    }

    pub fn run(&self, engine: MakeEngine) -> Result<Findings> {
        self.update(&mut self.trainer(engine)?)
    }

    /// Small updates that between them run every line of every CUDA kernel, and cuBLAS's products.
    pub fn of_every_kernel(acting_engine: MakeEngine) -> Result<Vec<Self>> {
        let image =
            Space::Box { dtype: Dtype::Uint8, shape: vec![2, 12, 13], low: vec![Some(0.0)], high: vec![Some(255.0)] };
        let vector = Space::vector(&[-1.0; 3], &[1.0; 3]);
        let action = Space::Tuple { items: vec![Space::discrete(3), vector.clone()] };
        let mixed = Spaces::new(Space::Tuple { items: vec![image, vector.clone()] }, action).with_masks();
        let with_memory = |algo: &str, memory: &str, activation: &str| {
            format!(
                "algo = '{algo}'\nenvs = 4\nrollout.length = 4\ntrain = {{ epochs = 1, minibatches = 2, lr = 1e-4 }}\n\
                 network = {{ memory = '{memory}', activation = '{activation}', memory_size = 34, hidden = [17] }}"
            )
        };
        // Blocks share out the sums over so many rows, and so many actions do not fit in registers.
        let large = "envs = 65\nrollout.length = 8\ntrain = { epochs = 2, minibatches = 1, lr = 1e-4 }\n\
            network = { hidden = [33, 500, 5], shared = true }";
        let replaying = "algo = 'sac'\nrollout.length = 3\nnetwork = { hidden = [17], layer_norm = true }\n\
            replay = { start = 0, batch = 9, ratio = 0.25 }\ntrain = { lr = 0.01, tau = 0.5, optimizer = 'muon' }";
        let cases = [
            (mixed.clone(), with_memory("ppo", "lstm", "tanh")),
            (mixed, with_memory("impala", "gru", "relu")),
            (Spaces::new(vector.clone(), Space::discrete(25)), large.into()),
            (Spaces::new(vector.clone(), vector), replaying.into()),
        ];
        let trial = |(spaces, text): (Spaces, String)| {
            let config = Config::from_toml(&format!("preset = 'none'\n{text}"), "the self-check's config")?;
            Self::new(&spaces, config, acting_engine)
        };
        cases.into_iter().map(trial).collect()
    }
}

impl Findings {
    /// An error unless each number is within `tolerance` of its twin, as a share of the largest of its kind.
    ///
    /// Adam divides by a gradient's size, so a change of weight gets ten times that.
    pub fn agree_with(&self, reference: &Self, tolerance: f32) -> Result<()> {
        for (((what, ours), (_, theirs)), slack) in self.0.iter().zip(&reference.0).zip([1.0, 1.0, 1.0, 10.0]) {
            let largest = theirs.iter().fold(f32::MIN_POSITIVE, |largest, x| largest.max(x.abs()));
            for (i, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
                ensure!(
                    (ours - theirs).abs() <= slack * tolerance * largest,
                    "{what} {i} is {ours} where {theirs} is right"
                );
            }
        }
        Ok(())
    }

    /// A looser test, for products that round their factors: each kind as a whole has its twin's norm and direction.
    pub fn resemble(&self, reference: &Self) -> Result<()> {
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
        for ((what, ours), (_, theirs)) in self.0.iter().zip(&reference.0) {
            let [own, right] = [ours, theirs].map(|all| dot(all, all).sqrt());
            let cosine = dot(ours, theirs) / (own * right);
            ensure!(
                (own / right - 1.0).abs() < 0.03 && cosine > 0.99,
                "each {what} taken together has {:.3} times the right norm, and a cosine of {cosine:.3} with what is right",
                own / right
            );
        }
        Ok(())
    }
}
