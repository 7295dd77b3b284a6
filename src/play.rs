//! Playing a trained policy for `eval` and `record`, on the CPU whatever it was trained on.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use troupe_actor::{Evaluation, Player, Rival, Watcher};
use troupe_common::config::{Config, Critic, Curriculum, Settings};
use troupe_common::seed::{Purpose, Rng};
use troupe_common::trajectory::Episode;
use troupe_common::{origin, refuse, say};
use troupe_envs::{Environments, Fault, Group, Setup, Supplies};
use troupe_policy::{Acting, Manner};

use crate::stored::Stored;
use crate::torch::{Processor, Torch};
use crate::{Troupe, check, cli, device};

/// Keys and tables that playing a policy reads.
const READ: [&str; 11] = [
    "env",
    "env_args",
    "wrappers",
    "code",
    "preset",
    "seed",
    "eval",
    "timeout",
    "log.sum",
    "rollout.isolate",
    "rollout.vector",
];

/// The run's own settings under the user's. Another environment brings its own arguments and wrappers.
fn settle(stored: &Stored, options: &cli::Play) -> Result<(Config, Setup)> {
    let mut asked = Settings::default();
    options.environment.apply(&mut asked)?;
    let mut trained = stored.config()?;
    if !trained.has_env() && !asked.has("env") {
        refuse!("this policy was cloned with no environment\n  fix: name one with --env");
    }
    let is_trusted = stored.is_trusted();
    let changes_env = asked.keys().any(|key| key.contains("env_args") || key.ends_with("wrappers"));
    if trained.evaluation_call().is_some() && !is_trusted && !changes_env {
        say::warning(
            "the policy file is outside its run's folder, so its curriculum's last level is not set\n  fix: add --trust",
        );
    }
    if trained.evaluation_call().is_none() || !is_trusted || changes_env {
        trained.curriculum = Curriculum { call: None, levels: Vec::new(), threshold: None, ..trained.curriculum };
    }
    trained = trained.for_evaluation().unwrap_or(trained);
    (trained.eval.env_args, trained.eval.wrappers) = (None, None);

    let is_same = asked.text("env").is_none_or(|env| env == trained.env);
    let config = if is_same { trained.settings().overlay(&asked) } else { asked.clone() }.resolve()?;
    let mut config =
        Config { envs: trained.envs, policies: Default::default(), ..config.for_evaluation().unwrap_or(config) };
    config.network.critic = Critic::Own;
    config.self_play.pool = 0;
    let is_read = |key: &&str| READ.contains(key) || READ.contains(&key.split('.').next().unwrap_or(key));
    for key in asked.keys().filter(|key| !is_read(key)) {
        say::warning(format_args!("`{key}` has no effect on playing a policy"));
    }
    let setup = Setup {
        rules: stored.policies.first().origin.details.read_by,
        directory: stored.directory(asked.has("env")).filter(|_| is_same),
        distrusts_env: !is_trusted && !asked.has("env"),
        distrusts_wrappers: !is_trusted && is_same && !asked.has("wrappers"),
        most_row_bytes: None,
    };
    Ok((config, setup))
}

/// Says how far a long evaluation is, beside what another watcher does.
struct Showing<'a> {
    inner: &'a mut dyn Watcher,
    episodes: usize,
    shown: Instant,
}

impl Watcher for Showing<'_> {
    fn before_step(&mut self, environments: &mut Environments, group: &Group, done: usize) -> Result<(), Fault> {
        if self.shown.elapsed() > Duration::from_secs(5) {
            self.shown = Instant::now();
            say::note(format_args!("playing episode {} of {}", done + 1, self.episodes));
        }
        self.inner.before_step(environments, group, done)
    }

    fn after_step(&mut self, group: &Group) -> Result<(), Fault> {
        self.inner.after_step(group)
    }
}

pub struct Game<'a> {
    program: &'a Troupe,
    options: &'a cli::Play,
    pub stored: Stored,
    pub config: Config,
    pub supplies: Supplies,
    setup: Setup,
}

impl<'a> Game<'a> {
    pub fn new(program: &'a Troupe, options: &'a cli::Play) -> Result<Self> {
        let stored = Stored::open(program, &options.policy)?;
        let (config, setup) = settle(&stored, options)?;
        let supplies = Supplies { python: options.environment.python.resolve(), registered: program.envs.clone() };
        Ok(Self { program, options, stored, config, supplies, setup })
    }

    fn acting(&self, stored: &Stored) -> Result<Vec<Acting>> {
        let torch = Torch::new(self.supplies.python.clone(), Processor::ONE_CORE, false);
        let trained = Config { timeout: self.config.timeout, ..stored.config()? };
        for policy in &stored.policies.each {
            torch.revive(policy, &trained, stored.directory(false).as_deref())?;
        }
        stored.policies.acting(&|plan, network| match network.encoder {
            Some(_) => Ok(Box::new(torch.engine(plan, network)?)),
            None => device::on_cpu(plan, network),
        })
    }

    /// `opponent` is the word `random`, or a run.
    pub fn play(&self, opponent: Option<&Path>, watcher: &mut dyn Watcher) -> Result<Vec<Episode>> {
        let Self { options, config, stored, .. } = self;
        let manner = if options.sample { Manner::Sampled } else { Manner::Greedy };
        let mut acting = self.acting(stored)?;
        let player = Player { lineup: &stored.policies.lineup, acting: &mut acting, manner };
        let open = |run: &Path| -> Result<_> {
            let other = Stored::open(
                self.program,
                &cli::PolicyFile { run: run.into(), at: None, trust: options.policy.trust },
            )?;
            Ok((self.acting(&other)?, other))
        };
        let mut other = opponent.filter(|run| !run.as_os_str().eq_ignore_ascii_case("random")).map(open).transpose()?;
        let rival = match &mut other {
            Some((acting, other)) => Some(Rival::Player(Player { lineup: &other.policies.lineup, acting, manner })),
            None => opponent.map(|_| Rival::Random),
        };
        self.setup.directory.as_deref().inspect(|directory| origin::announce_workplace(directory));
        let mut environments =
            Environments::load(config, &self.supplies, self.setup.clone(), Default::default()).map_err(check::error)?;
        let episodes = options.episodes.map_or(config.eval.episodes, |episodes| episodes as usize);
        let evaluation = Evaluation {
            index: config.envs,
            seed: options.seed.unwrap_or(Rng::at(config.seed, Purpose::FreshEpisodes, &[]).next_u64()),
            episodes,
            max_steps: config.eval.max_steps,
            call: config.evaluation_call(),
            abandon: &Default::default(),
        };
        let mut showing = Showing { inner: watcher, episodes, shown: Instant::now() };
        let played = evaluation.play(&mut environments, player, rival, &mut showing);
        environments.take_notices().iter().for_each(say::warning);
        let trained = &stored.policies.first().origin.details;
        if let Some(files) = environments.details().and_then(|details| details.changed_code(trained)) {
            say::warning(format_args!("the environment's code has changed since this policy was trained: {files}"));
        }
        played.map_err(check::error)
    }
}
