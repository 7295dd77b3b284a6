//! Environments written in Rust: the trait that users implement, and its host.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use troupe_common::actions::Component;
use troupe_common::config::{Config, Timeout};
use troupe_common::lineup::Lineup;
use troupe_common::say;
use troupe_common::seed::Rng;
use troupe_common::space::Spaces;
use troupe_common::trajectory::TrajectoryShape;
use troupe_common::trajectory::WITH_LAST_OBSERVATION;

use crate::contract::Contract;
use crate::{Fault, FaultKind, Group, Host, Instance, Picture, Slots};

/// One instance of an environment.
pub trait Env: 'static {
    fn spaces(&self) -> Spaces;

    /// Starts an episode. For a run to repeat, draw all of the episode's randomness from `seed`.
    fn reset(&mut self, seed: u64) -> Result<()>;

    /// `action` has a number for each element of the action space: a choice's value, or a real within its bounds.
    fn step(&mut self, action: &[f32]) -> Result<Step>;

    /// Pushes each part of the observation in the space's order and dtype. A `Discrete` is an `i64`.
    fn observe(&self, observation: &mut Observation);

    /// With [`Spaces::with_masks`]: sets to 0 the entry of each value of each choice that is illegal now.
    fn mask(&self, _legal: &mut [u8]) {}

    /// What it looks like now, for `troupe eval --video`.
    fn render(&self) -> Option<Picture> {
        None
    }

    /// Its whole state, in at most 1 MB. With this and `restore`, episodes outlive a lost actor or a resume.
    fn save(&self) -> Option<Vec<u8>> {
        None
    }

    /// Returns to a state that `save` gave.
    fn restore(&mut self, _saved: &[u8]) -> Result<()> {
        bail!("it implements `save` but not `restore`")
    }
}

/// What an action led to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Step {
    pub reward: f64,
    /// The episode is over, and no more reward could follow.
    pub terminated: bool,
    /// The episode was cut off, as by a time limit.
    pub truncated: bool,
}

impl Step {
    pub fn new(reward: f64, terminated: bool, truncated: bool) -> Self {
        Self { reward, terminated, truncated }
    }
}

/// Where an [`Env`] writes what the policy sees.
pub struct Observation<'a>(pub(crate) &'a mut Vec<u8>);

impl Observation<'_> {
    #[inline]
    pub fn push<T: bytemuck::NoUninit>(&mut self, values: &[T]) {
        self.0.extend_from_slice(bytemuck::cast_slice(values));
    }
}

/// A Rust environment under the name that `--env` takes.
#[derive(Clone)]
pub struct Registered {
    pub(crate) name: String,
    pub(crate) takes_arguments: bool,
    host: Arc<MakeHost>,
}

type MakeHost = dyn Fn(&Config) -> Box<dyn Host>;

impl Registered {
    pub fn new<E: Env>(name: &str, make: impl Fn(&Instance) -> Result<E> + 'static) -> Self {
        let make: Arc<Make<E>> = Arc::new(make);
        let host = move |config: &Config| -> Box<dyn Host> {
            let cursor = Cursor::watched(config.env.clone(), config.timeout);
            Box::new(Native { make: make.clone(), arguments: config.env_args.clone(), groups: BTreeMap::new(), cursor })
        };
        Self { name: name.into(), takes_arguments: true, host: Arc::new(host) }
    }

    pub(crate) fn host(&self, config: &Config) -> Result<Box<dyn Host>, Fault> {
        let refuse = |what: &str| Err(Fault::new(FaultKind::Unusable, what));
        if !self.takes_arguments && (!config.env_args.is_empty() || !config.wrappers.is_empty()) {
            return refuse(&format!(
                "the built-in one takes no `env_args` or `wrappers`\n  fix: use --env gymnasium:{}",
                self.name
            ));
        }
        if config.rollout.vector {
            let other =
                if self.takes_arguments { String::new() } else { format!(", or use --env gymnasium:{}", self.name) };
            return refuse(&format!(
                "`rollout.vector` is for Python, and it is written in Rust\n  fix: leave that out{other}"
            ));
        }
        if !config.wrappers.is_empty() {
            return refuse("`wrappers` are Python's, and it is written in Rust\n  fix: set wrappers = []");
        }
        Ok((self.host)(config))
    }
}

/// Which call is running, for a watchdog. A thread cannot be killed, so a hang ends the process.
#[derive(Default)]
struct Cursor {
    /// 0 between calls.
    calls: AtomicU64,
    /// Twice the instance's index, plus 1 for a step.
    place: AtomicU64,
}

impl Cursor {
    fn watched(env: String, timeout: Timeout) -> Arc<Self> {
        const TICK: Duration = Duration::from_millis(250);
        let cursor = Arc::new(Self::default());
        let watched = Arc::downgrade(&cursor);
        std::thread::spawn(move || {
            let (mut last, mut still) = ((0, 0), Duration::ZERO);
            while let Some(now) =
                watched.upgrade().map(|cursor| (cursor.calls.load(Relaxed), cursor.place.load(Relaxed)))
            {
                still = if now == last && now.0 % 2 == 1 { still + TICK } else { Duration::ZERO };
                let (key, limit) =
                    if now.1 % 2 == 1 { ("env_step", timeout.env_step) } else { ("start", timeout.start) };
                if still > limit.0 {
                    say::warning(format_args!(
                        "environment {env}, index {}, hung for {limit} (timeout.{key})",
                        now.1 / 2
                    ));
                    std::process::exit(1);
                }
                last = now;
                std::thread::sleep(TICK);
            }
        });
        cursor
    }

    #[inline]
    fn enter(&self, index: usize, stepping: bool) {
        self.place.store(2 * index as u64 + u64::from(stepping), Relaxed);
    }

    /// Runs calls to one group's environments, and gives an error or a panic to the instance that caused it.
    fn guard(&self, group: &mut Group, calls: impl FnOnce(&mut Group) -> Result<(), Fault>) {
        // Only this thread writes the count, so it needs no lock.
        let before = self.calls.load(Relaxed);
        self.calls.store(before + 1, Relaxed);
        let result = catch_unwind(AssertUnwindSafe(|| calls(group)));
        self.calls.store(before + 2, Relaxed);
        if let Err(fault) = result.unwrap_or_else(|_| Err(failed("it panicked, with the message above"))) {
            group.fail(fault.of(self.place.load(Relaxed) as usize / 2));
        }
    }
}

fn failed(cause: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::Failed, cause)
}

type Make<E> = dyn Fn(&Instance) -> Result<E>;

struct Native<E> {
    make: Arc<Make<E>>,
    arguments: toml::Table,
    /// By their first index. Each instance has the generator of its episodes' seeds.
    groups: BTreeMap<usize, Vec<(E, Rng)>>,
    cursor: Arc<Cursor>,
}

#[inline]
fn observe(env: &impl Env, rows: &mut Vec<u8>, contract: &Contract) -> Result<(), Fault> {
    let before = rows.len();
    env.observe(&mut Observation(rows));
    let (pushed, wanted) = (rows.len() - before, contract.policies[0].row_bytes);
    if pushed != wanted {
        let what =
            format!("observe() pushed {pushed} bytes, and {} has {wanted}", contract.lineup.spaces(0).observation);
        return Err(Fault::new(FaultKind::Breach, what));
    }
    Ok(())
}

#[inline]
fn mask(env: &impl Env, masks: &mut Vec<u8>, width: usize) {
    if width > 0 {
        let before = masks.len();
        masks.resize(before + width, 1);
        env.mask(&mut masks[before..]);
    }
}

#[inline]
fn view(env: &impl Env, slot: usize, slots: &mut Slots, contract: &Contract) -> Result<(), Fault> {
    slots.acting.push(slot as u32);
    mask(env, &mut slots.masks, contract.policies[0].actions.mask_width);
    observe(env, &mut slots.observations, contract)
}

/// Takes one instance's generator and state off the front of a snapshot.
fn restore(env: &mut impl Env, snapshot: &mut &[u8]) -> Result<Rng> {
    let mut word = || Some(u64::from_le_bytes(snapshot.split_off(..8)?.try_into().ok()?));
    let (rng, len) = word().zip(word()).context("its snapshot is cut off")?;
    env.restore(snapshot.split_off(..len as usize).context("its snapshot is cut off")?)?;
    Ok(Rng(rng))
}

impl<E: Env> Host for Native<E> {
    fn open(&mut self, groups: &mut [&mut Group]) {
        for group in groups {
            self.cursor.guard(group, |group| {
                let mut instances = Vec::new();
                for (index, seed) in group.indices.clone().zip(group.seeds.clone()) {
                    self.cursor.enter(index, false);
                    let mut env = (self.make)(&Instance::new(index, &self.arguments)).map_err(failed)?;
                    let mut rng = Rng(seed.into());
                    env.reset(rng.next_u64()).map_err(failed)?;
                    let contract = Contract::new(Lineup::single(env.spaces()), false)?;
                    view(&env, instances.len(), &mut group.policies[0], &contract)?;
                    group.lineups.push(contract.lineup);
                    instances.push((env, rng));
                }
                self.groups.insert(group.indices.start, instances);
                Ok(())
            });
        }
    }

    fn restore(&mut self, group: &mut Group, mut snapshot: &[u8], contract: &Contract) {
        let instances = self.groups.get_mut(&group.indices.start).expect("an open group");
        self.cursor.guard(group, |group| {
            group.policies[0].clear_views();
            for (i, (env, rng)) in instances.iter_mut().enumerate() {
                self.cursor.enter(group.indices.start + i, false);
                *rng = restore(env, &mut snapshot).map_err(failed)?;
                view(env, i, &mut group.policies[0], contract)?;
            }
            Ok(())
        });
    }

    fn step(&mut self, groups: &mut [&mut Group], contract: &Contract) {
        let terms = &contract.policies[0];
        let width = terms.actions.width();
        for group in groups {
            let instances = self.groups.get_mut(&group.indices.start).expect("an open group");
            self.cursor.guard(group, |group| {
                for (i, (env, rng)) in instances.iter_mut().enumerate() {
                    let slots = &mut group.policies[0];
                    let action = &mut slots.actions[i * width..][..width];
                    for (value, component) in action.iter_mut().zip(&terms.actions.components) {
                        if let Component::Choice { start, .. } = component {
                            *value += *start as f32;
                        }
                    }
                    self.cursor.enter(group.indices.start + i, true);
                    let step = env.step(action).map_err(failed)?;
                    let keeps_last = step.terminated && contract.extras.last_observations;
                    let truncated = if keeps_last { WITH_LAST_OBSERVATION } else { step.truncated.into() };
                    slots.answer(i, step.reward, step.terminated, truncated);
                    slots.infos.extend(contract.extras.infos.iter().filter_map(|(_, default)| *default));
                    if truncated > step.terminated.into() {
                        observe(env, &mut slots.cut_observations, contract)?;
                        mask(env, &mut slots.cut_masks, terms.cut_mask_width);
                    }
                    if step.terminated || step.truncated {
                        group.end_episode(i, Vec::new());
                        self.cursor.enter(group.indices.start + i, false);
                        env.reset(rng.next_u64()).map_err(failed)?;
                    }
                    view(env, i, &mut group.policies[0], contract)?;
                }
                Ok(())
            });
        }
    }

    fn render(&mut self, group: &Group) -> Result<Picture, Fault> {
        let picture = self.groups[&group.indices.start][0].0.render();
        picture.ok_or_else(|| {
            Fault::new(FaultKind::Unusable, "it has no `Env::render`\n  fix: add one, or leave out --video")
        })
    }

    fn close(&mut self, group: &Group) {
        self.groups.remove(&group.indices.start);
    }

    fn save(&mut self, group: &mut Group, snapshot: &mut Vec<u8>) -> bool {
        self.groups[&group.indices.start].iter().all(|(env, rng)| {
            let Some(saved) = env.save() else { return false };
            assert!(saved.len() + 64 <= TrajectoryShape::SNAPSHOT_BYTES, "`Env::save` gave more than 1 MB");
            snapshot.extend_from_slice(bytemuck::cast_slice(&[rng.0, saved.len() as u64]));
            snapshot.extend(saved);
            true
        })
    }
}
