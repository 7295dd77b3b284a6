//! Playing a trained policy for `eval` and `record`, on the CPU whatever it was trained on.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use troupe_actor::{Evaluation, Played, Player, Rival, Watcher};
use troupe_common::config::{Config, Settings, Waiver};
use troupe_common::origin::Sources;
use troupe_common::seed::{Purpose, Rng};
use troupe_common::{origin, say};
use troupe_envs::{Environments, Fault, FaultKind, Group, Supplies};
use troupe_policy::{Acting, Manner};

use crate::commands::check;
use crate::python::torch::{Processor, Torch};
use crate::roles::device;
use crate::stored::Stored;
use crate::stored::task::{self, Task};
use crate::{Troupe, cli};

/// Checks the environment's code and says how far a long evaluation is, beside what another watcher does.
struct Showing<'a> {
    inner: &'a mut dyn Watcher,
    episodes: usize,
    shown: Instant,
    /// The code that the environment must have, until it has been made.
    code: Option<&'a Sources>,
}

impl Watcher for Showing<'_> {
    fn before_step(&mut self, environments: &mut Environments, group: &Group, done: usize) -> Result<(), Fault> {
        let found = self.code.take().zip(environments.details());
        if let Some(files) = found.and_then(|(trained, details)| details.sources.changed_files(trained)) {
            let cause = format!("the environment's code has changed since this policy was trained: {files}");
            let refusal = Waiver::ChangedCode.refusal(cause, "to play the code as it is now, name it with --env");
            return Err(Fault::new(FaultKind::Unusable, refusal));
        }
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
    setup: troupe_envs::Setup,
    is_as_trained: bool,
}

impl<'a> Game<'a> {
    pub fn new(program: &'a Troupe, options: &'a cli::Play) -> Result<Self> {
        let stored = Stored::open(program, &options.policy)?;
        let mut asked = Settings::default();
        options.environment.apply(&mut asked)?;
        let Task { config, setup, is_as_trained } = task::for_playing(&stored, asked)?;
        let supplies = Supplies { python: options.environment.python.resolve(), registered: program.envs.clone() };
        Ok(Self { program, options, stored, config, supplies, setup, is_as_trained })
    }

    fn acting(&self, stored: &Stored) -> Result<Vec<Acting>> {
        let torch = Torch::new(self.supplies.python.clone(), Processor::ONE_CORE, false);
        let trained = Config { timeout: self.config.timeout, ..stored.config()? };
        stored.refuse_changed_script("encoder")?;
        for policy in &stored.policies.each {
            torch.revive(policy, &trained, stored.directory(false).as_deref())?;
        }
        stored.policies.acting(&|plan, network| match network.encoder {
            Some(_) => Ok(Box::new(torch.engine(plan, network)?)),
            None => device::on_cpu(plan, network),
        })
    }

    /// `opponent` is the word `random`, or a run.
    pub fn play(&self, opponent: Option<&Path>, watcher: &mut dyn Watcher) -> Result<Played> {
        let Self { options, config, stored, .. } = self;
        let manner = if options.sample { Manner::Sampled } else { Manner::Greedy };
        let mut acting = self.acting(stored)?;
        let player = Player { lineup: &stored.policies.lineup, acting: &mut acting, manner };
        let open = |run: &Path| -> Result<_> {
            let other =
                Stored::open(self.program, &cli::PolicyFile { run: run.into(), at: None, ..options.policy.clone() })?;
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
        let code = self.is_as_trained.then_some(&stored.policies.first().origin.details.sources);
        let mut showing = Showing { inner: watcher, episodes, shown: Instant::now(), code };
        let played = evaluation.play(&mut environments, player, rival, &mut showing);
        environments.take_notices().iter().for_each(say::warning);
        played.map_err(check::error)
    }
}
