//! Each algorithm against a plain version from its paper, which shares no formula, store or optimiser with it.

#[allow(dead_code, reason = "other tests use the rest")]
mod cases;

use candle_core::{D, DType, Device, Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW};
use troupe_algorithms::trial::Trial;
use troupe_algorithms::{Clock, Rollout};
use troupe_common::space::{Space, Spaces};
use troupe_common::trajectory::{GroupId, Trajectory};

use self::cases::{config, on_cpu, vector};

const FEATURES: usize = 3;
const CHOICES: usize = 4;
const REALS: usize = 2;
const HIDDEN: usize = 5;

/// One environment's step.
struct Step {
    observation: Vec<f32>,
    next_observation: Vec<f32>,
    action: Vec<f32>,
    penalties: Vec<f32>,
    log_prob: f32,
    reward: f32,
    terminated: bool,
    ends: bool,
}

/// Each environment's steps in turn.
fn steps(trial: &Trial, t: &Trajectory) -> Vec<Step> {
    let envs = t.rewards.len() / trial.config.rollout.length;
    let row = |rows: &[u8], at: usize| {
        let mut row = bytemuck::pod_collect_to_vec(&rows[4 * FEATURES * at..][..4 * FEATURES]);
        trial.policy.scaling().apply(&mut row);
        row
    };
    let step = |at: usize| Step {
        observation: row(&t.observations, at),
        next_observation: match t.is_cut(at) {
            true => row(&t.cut_observations, (0..at).filter(|&earlier| t.is_cut(earlier)).count()),
            false => row(&t.observations, at + envs),
        },
        action: t.actions[at * (1 + REALS)..][..1 + REALS].into(),
        penalties: t.masks[at * CHOICES..][..CHOICES]
            .iter()
            .map(|&legal| if legal == 0 { -1e4 } else { 0.0 })
            .collect(),
        log_prob: t.log_probs[at],
        reward: t.rewards[at],
        terminated: t.terminated[at] != 0,
        ends: t.ends(at),
    };
    (0..envs).flat_map(|env| (env..t.rewards.len()).step_by(envs)).map(step).collect()
}

fn table(steps: &[Step], row: impl Fn(&Step) -> Vec<f32>) -> Result<Tensor> {
    Tensor::new(steps.iter().map(row).collect::<Vec<_>>(), &Device::Cpu)
}

/// The shared hidden layer, the two heads and the log standard deviations, in the order of the flat vector.
struct Model(Vec<Var>);

impl Model {
    fn new(mut flat: &[f32]) -> Result<Self> {
        let sizes = [
            (HIDDEN, FEATURES),
            (1, HIDDEN),
            (CHOICES + REALS, HIDDEN),
            (1, CHOICES + REALS),
            (1, HIDDEN),
            (1, 1),
            (1, REALS),
        ];
        let take =
            |size: (usize, usize)| Var::from_slice(flat.split_off(..size.0 * size.1).unwrap(), size, &Device::Cpu);
        sizes.into_iter().map(take).collect::<Result<_>>().map(Self)
    }

    fn head(&self, position: usize, x: &Tensor) -> Result<Tensor> {
        let layer = |at: usize, x: &Tensor| x.matmul(&self.0[at].t()?)?.broadcast_add(&self.0[at + 1]);
        layer(position, &layer(0, x)?.tanh()?)
    }

    fn value(&self, steps: &[Step], of: fn(&Step) -> Vec<f32>) -> Result<Tensor> {
        self.head(4, &table(steps, of)?)?.squeeze(1)
    }

    fn log_prob_and_entropy(&self, steps: &[Step]) -> Result<(Tensor, Tensor)> {
        let head = self.head(2, &table(steps, |step| step.observation.clone())?)?;
        let actions = table(steps, |step| step.action.clone())?;
        let logits = (head.narrow(1, 0, CHOICES)? + table(steps, |step| step.penalties.clone())?)?;
        let logs = candle_nn::ops::log_softmax(&logits, D::Minus1)?;
        let chosen = logs.gather(&actions.narrow(1, 0, 1)?.to_dtype(DType::U32)?.contiguous()?, 1)?.squeeze(1)?;
        let log_scale = (self.0[6].as_tensor() + 0.5 * std::f64::consts::TAU.ln())?;
        let z = (actions.narrow(1, 1, REALS)? - head.narrow(1, CHOICES, REALS)?)?.broadcast_div(&self.0[6].exp()?)?;
        let log_prob = (chosen - (z.sqr()? * 0.5)?.broadcast_add(&log_scale)?.sum(1)?)?;
        Ok((log_prob, (log_scale + 0.5)?.sum(1)?.broadcast_sub(&(logs.exp()? * logs)?.sum(1)?)?))
    }
}

/// Advantages and targets as the papers' sums, with no recursion.
fn estimates(trial: &Trial, model: &Model, steps: &[Step]) -> Result<(Vec<f32>, Vec<f32>)> {
    let [gamma, lambda] = [trial.config.train.gamma as f32, trial.config.train.lambda as f32];
    let length = trial.config.rollout.length;
    let values: Vec<f32> = model.value(steps, |step| step.observation.clone())?.to_vec1()?;
    let next: Vec<f32> = model.value(steps, |step| step.next_observation.clone())?.to_vec1()?;
    let log_probs: Vec<f32> = model.log_prob_and_entropy(steps)?.0.to_vec1()?;
    let mut returns = Vec::new();
    for (t, step) in steps.iter().enumerate() {
        returns.push(step.reward + if t % length == 0 || steps[t - 1].ends { 0.0 } else { gamma * returns[t - 1] });
    }
    let deviation =
        troupe_common::metrics::mean_and_deviation(&returns.into_iter().map(f64::from).collect::<Vec<_>>()).1;
    let reward = |t: usize| steps[t].reward / deviation as f32;
    let next = |t: usize| if steps[t].terminated { 0.0 } else { next[t] };
    let last = |t: usize| (t..).find(|&k| steps[k].ends || (k + 1) % length == 0).unwrap();
    let ratio = |t: usize| if trial.config.algo == "ppo" { 1.0 } else { (log_probs[t] - steps[t].log_prob).exp() };
    let c_clip = if trial.config.algo == "ppo" { 1.0 } else { trial.config.train.c_clip as f32 };
    let rho = |t: usize| ratio(t).min(trial.config.train.rho_clip as f32);
    let target = |s: usize| {
        let term = |t: usize| {
            (s..t).map(|i| gamma * lambda * ratio(i).min(c_clip)).product::<f32>()
                * rho(t)
                * (reward(t) + gamma * next(t) - values[t])
        };
        values[s] + (s..=last(s)).map(term).sum::<f32>()
    };
    let advantage = |s: usize| {
        let later = if last(s) > s { lambda * target(s + 1) + (1.0 - lambda) * values[s + 1] } else { next(s) };
        reward(s) + gamma * later - values[s]
    };
    Ok((0..steps.len()).map(|s| (advantage(s), target(s))).unzip())
}

/// The parameters after the update, and the mean of the policy's loss, the value's and the entropy.
fn plain_update(trial: &Trial) -> Result<(Vec<f32>, [f32; 3])> {
    let train = &trial.config.train;
    let steps: Vec<Step> = trial.trajectories.iter().flat_map(|own| steps(trial, own)).collect();
    let model = Model::new(trial.policy.parameters.get().unwrap())?;
    let (advantages, targets) = estimates(trial, &model, &steps)?;
    let [advantages, targets] = [advantages, targets].map(|all| Tensor::new(all, &Device::Cpu).unwrap());
    let centred = advantages.broadcast_sub(&advantages.mean_all()?)?;
    let advantages = centred.broadcast_div(&centred.sqr()?.mean_all()?.sqrt()?)?;
    let old_values = model.value(&steps, |step| step.observation.clone())?.detach();
    let ([beta1, beta2], weight_decay) = (train.betas, train.weight_decay);
    let mut adam =
        AdamW::new(model.0.clone(), ParamsAdamW { lr: train.lr, eps: train.adam_epsilon, beta1, beta2, weight_decay })?;
    let mut means = [0.0; 3];
    for _ in 0..train.epochs {
        let (log_prob, entropy) = model.log_prob_and_entropy(&steps)?;
        let ratio = (&log_prob - table(&steps, |step| vec![step.log_prob])?.squeeze(1)?)?.exp()?;
        let gain = match &*trial.config.algo {
            "impala" => ((ratio.minimum(train.rho_clip as f32)?.detach() * &advantages)? * log_prob)?,
            _ => (&ratio * &advantages)?.minimum(&(ratio.clamp(1.0 - train.clip, 1.0 + train.clip)? * &advantages)?)?,
        };
        let value = model.value(&steps, |step| step.observation.clone())?;
        let mut error = (&value - &targets)?.sqr()?;
        if let Some(clip) = train.value_clip {
            error =
                error.maximum(&(((&value - &old_values)?.clamp(-clip, clip)? + &old_values)? - &targets)?.sqr()?)?;
        }
        let terms = [gain.neg()?.mean_all()?, error.mean_all()?, entropy.mean_all()?];
        let loss = ((&terms[0] + (&terms[1] * train.value_coef)?)? - (&terms[2] * train.entropy)?)?;
        let gradients = loss.backward()?;
        let squares = model.0.iter().map(|own| gradients.get(own).unwrap().sqr()?.sum_all()?.to_scalar::<f32>());
        let norm = f64::from(squares.sum::<Result<f32>>()?.sqrt());
        adam.backward_step(&(loss * (train.max_grad_norm / norm).min(1.0))?)?;
        means
            .iter_mut()
            .zip(terms)
            .for_each(|(mean, term)| *mean += term.to_scalar::<f32>().unwrap() / train.epochs as f32);
    }
    Ok((Tensor::cat(&model.0.iter().map(|own| own.flatten_all()).collect::<Result<Vec<_>>>()?, 0)?.to_vec1()?, means))
}

fn trial(seed: usize, more: &str) -> Trial {
    let action = Space::Tuple { items: vec![Space::discrete(CHOICES), vector(REALS)] };
    let mut config = config(&format!(
        "seed = {seed}\nenvs = 5\nrollout = {{ length = 9, group = 2 }}\ntrain.minibatches = 1\n{more}"
    ));
    config.network.hidden = vec![HIDDEN];
    config.network.shared = true;
    config.train.lr = 0.02;
    config.train.entropy = 0.1;
    config.train.gamma = 0.9;
    config.train.lambda = 0.8;
    config.normalize.advantages = true;
    Trial::new(&Spaces::new(vector(FEATURES), action).with_masks(), config, &on_cpu).unwrap()
}

#[test]
fn several_steps_of_each_algorithm_end_where_the_plain_version_does() -> Result<()> {
    for seed in 0..24 {
        let algo = ["ppo", "appo", "impala"][seed % 3];
        let clip = ["'none'", "0.05"][seed % 2];
        let norm = [0.1, 100.0][seed / 6 % 2];
        let others = [
            "",
            "train.rho_clip = 1.2\ntrain.c_clip = 0.9\ntrain.betas = [0.5, 0.9]\ntrain.adam_epsilon = 1e-3\ntrain.weight_decay = 0.5",
        ];
        let others = others[seed / 12];
        let trial = trial(
            seed,
            &format!(
                "algo = '{algo}'\ntrain.epochs = 4\ntrain.value_clip = {clip}\ntrain.max_grad_norm = {norm}\n{others}"
            ),
        );
        let (expected, means) = plain_update(&trial)?;
        let mut algorithm = trial.trainer(&on_cpu).unwrap();
        let found = trial.update(&mut algorithm).unwrap();
        assert!(found.0[0].1[2..].iter().zip(means).all(|(ours, theirs)| (ours - theirs).abs() < 1e-3), "seed {seed}");
        let policy = algorithm.policy();
        assert!(
            policy.parameters.get().unwrap().iter().zip(expected).all(|(ours, theirs)| (ours - theirs).abs() < 1e-3),
            "seed {seed}"
        );
    }
    Ok(())
}

#[test]
fn the_kl_stop_takes_the_first_step_and_no_other() {
    let [stopped, single] = ["train.epochs = 9\ntrain.target_kl = 1e-9", "train.epochs = 1"].map(|more| {
        let trial = trial(0, more);
        let mut algorithm = trial.trainer(&on_cpu).unwrap();
        (trial.update(&mut algorithm).unwrap().0.split_off(1), algorithm.gradient_steps())
    });
    assert_eq!(stopped, single);
    assert_eq!(stopped.1, 1);
}

#[test]
fn a_loss_that_is_not_finite_is_named_and_leaves_the_policy_as_it_was() {
    let mut trial = trial(0, "normalize.rewards = false");
    trial.trajectories[1].rewards[3] = 1e30;
    let mut algorithm = trial.trainer(&on_cpu).unwrap();
    assert!(
        trial.update(&mut algorithm).err().unwrap().to_string().contains("not finite in update 1 (value_loss is inf)")
    );
    assert_eq!(algorithm.policy().weights_sum().unwrap(), trial.policy.weights_sum().unwrap());
}

/// With a free lag, a batch mixes actors that had different normalisers.
#[test]
fn each_rollout_is_normalised_as_its_own_actor_normalised_it() {
    let trial = trial(0, "lag = 'free'");
    let update = |shifts: [f32; 3]| {
        let mut algorithm = trial.trainer(&on_cpu).unwrap();
        let shifted = |(t, shift): (&Trajectory, f32)| {
            let moved = |rows: &[u8]| {
                bytemuck::pod_collect_to_vec::<_, f32>(rows).iter().flat_map(|x| (x + shift).to_le_bytes()).collect()
            };
            let t = Trajectory {
                observations: moved(&t.observations),
                cut_observations: moved(&t.cut_observations),
                ..t.clone()
            };
            let mut scaling = trial.policy.scaling();
            scaling.mean.iter_mut().for_each(|mean| *mean += shift);
            (algorithm.packer().pack(&t).unwrap(), t, scaling)
        };
        let all: Vec<_> = trial.trajectories.iter().zip(shifts).map(shifted).collect();
        let mut batch = Vec::new();
        for (group, (packed, trajectory, scaling)) in all.iter().enumerate() {
            batch.push(Rollout {
                slots: trial.config.groups().members(GroupId(group)),
                is_restarted: false,
                scaling,
                trajectory,
                packed,
            });
        }
        algorithm.update(&batch, Clock::default()).unwrap().get("value_loss").unwrap()
    };
    assert!((update([0.0; 3]) - update([1.0, -2.0, 3.0])).abs() < 1e-4);
}
