//! The command line, and the settings that it amounts to.

use std::path::{Path, PathBuf};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use troupe_common::config::{self, Settings, Span, literal};
use troupe_common::error::Refusal;
use troupe_common::roles::DeviceSpec;
use troupe_common::{limits, refuse, say};
use troupe_proto::{Address, Credentials};

const EXAMPLES: &str = "\
Examples:
  troupe train --env CartPole-v1 --stop-at-return 475
  mpiexec -np 4 troupe train --env LunarLander-v3 --out runs/lander
  troupe train --env my_env.py:MyEnv --env-arg size=8 --set network.memory=lstm
  mpiexec -np 4 troupe doctor";

/// A distributed reinforcement-learning trainer: one learner on one GPU, actors on CPUs.
#[derive(Parser)]
#[command(name = "troupe", after_help = EXAMPLES, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a learner and its actors: one for each rank under mpiexec or srun, and else local ones
    #[command(after_help = EXAMPLES)]
    Train(Train),
    /// Run the learner as a service, which actors join
    #[command(
        after_help = "Example:\n  TROUPE_TOKEN=… troupe learner --env Hopper-v5 --listen 0.0.0.0:50051 --actors 8 --out runs/hopper"
    )]
    Learner(Learner),
    /// Run an actor as a service
    #[command(after_help = "Example:\n  TROUPE_TOKEN=… troupe actor --learner gpu-node:50051")]
    Actor(Actor),
    /// Show what each rank sees, the placement that `train` would choose, and each problem with its fix
    #[command(after_help = "Example:\n  mpiexec -np 4 troupe doctor --device cuda")]
    Doctor(Doctor),
    /// Check an environment against the Gymnasium API or, with no --env, check that this install learns
    #[command(after_help = "Example:\n  troupe check --env my_env.py:MyEnv")]
    Check(Check),
    /// Show a run's progress, actors and bottleneck
    #[command(after_help = "Example:\n  troupe status runs/hopper")]
    Status(Status),
    /// Play a trained policy, on the CPU
    #[command(after_help = "Example:\n  troupe eval runs/lander --episodes 100 --video lander.gif")]
    Eval(Eval),
    /// Play a trained policy, and write its episodes as demonstrations
    #[command(after_help = "Example:\n  troupe record runs/lander --episodes 25 --out lander.npz")]
    Record(Record),
    /// Write a policy with its preprocessing, for any ONNX runtime
    #[command(after_help = "Example:\n  troupe export runs/lander --onnx lander.onnx")]
    Export(Export),
    #[command(name = "__describe", hide = true)]
    Describe(OnePolicy),
    /// Train every combination of some settings and seeds; the same command resumes
    #[command(
        after_help = "Example:\n  troupe sweep --env Acrobot-v1 --seeds 0-2 --grid train.lr=1e-3,3e-4 --jobs 2 --out runs/rates"
    )]
    Sweep(Sweep),
    /// Compare runs: a table with 95% confidence intervals, a page and a figure
    #[command(after_help = "Example:\n  troupe report runs --html report.html --csv table.csv --svg curves.svg")]
    Report(Report),
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = "Example:\n  source <(troupe completions bash)")]
    Completions { shell: clap_complete::Shell },
}

pub fn completions(shell: clap_complete::Shell) -> anyhow::Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "troupe", &mut script);
    say::result(String::from_utf8(script)?).map(|()| 0)
}

pub fn parse() -> Result<Command, clap::Error> {
    let version: &str = format!("{} ({})", env!("CARGO_PKG_VERSION"), troupe_launch::mpi_build()).leak();
    Ok(Cli::from_arg_matches(&Cli::command().version(version).try_get_matches()?)?.command)
}

fn actor_count() -> impl clap::builder::TypedValueParser<Value = usize> {
    clap::builder::RangedU64ValueParser::new().range(1..=limits::ACTORS as u64)
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.trim().into(), value.into()))
        .filter(|(key, _): &(String, _)| !key.is_empty())
        .ok_or("expected KEY=VALUE")
}

fn steps(text: &str) -> Result<u64, &'static str> {
    config::count(&text.into())
        .and_then(|count| count.try_into().ok())
        .ok_or("expected a number of steps, such as 50000 or 50k")
}

fn span(text: &str) -> Result<Span, &'static str> {
    Span::try_from(toml::Value::from(text))
}

#[derive(Args)]
pub struct Environment {
    /// A built-in, Gymnasium or PettingZoo ID, module:ID, or path/file.py:NAME (a new run's default is CartPole-v1)
    #[arg(long, value_name = "ID")]
    pub env: Option<String>,
    /// A keyword argument for the environment, as a Python value or text; {index} becomes each instance's number
    #[arg(long, value_name = "K=V", value_parser = pair)]
    env_arg: Vec<(String, String)>,
    /// Any config key, as in train.lr=3e-4; VALUE is TOML or a Python value, or else text
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    set: Vec<(String, String)>,
    #[command(flatten)]
    pub python: Python,
}

impl Environment {
    pub fn apply(&self, settings: &mut Settings) -> Result<(), Refusal> {
        *settings = std::mem::take(settings).overlay(&crate::script::settings()?);
        let arguments = self.env_arg.iter().map(|(key, value)| (format!("env_args.{key}"), value));
        for (key, value) in arguments.chain(self.set.iter().map(|(key, value)| (key.clone(), value))) {
            settings.set_typed(&key, value);
        }
        for (key, value) in &self.env_arg {
            let is_unread = literal::argument(value).as_str() == Some(value) && !value.contains("{index");
            if is_unread && value.trim_start().starts_with(['(', '[', '{']) {
                say::warning(format_args!(
                    "--env-arg {key}={value} is not a valid list, tuple or dict, so it is passed as text\n  \
                     fix: put quotes around the words in it, and around the whole for the shell"
                ));
            }
        }
        self.env.iter().for_each(|env| settings.set("env", env.as_str().into()));
        Ok(())
    }
}

#[derive(Args)]
pub struct Python {
    /// The interpreter that has Gymnasium [default: the one that troupe is installed for, or else python3 on PATH]
    #[arg(long = "python", value_name = "PATH")]
    path: Option<PathBuf>,
}

impl Python {
    /// Absolute, with symlinks kept, since a virtual environment is one. One that is not found is
    /// left as it is: only a Python environment will miss it.
    pub fn resolve(&self) -> PathBuf {
        let installed_for = || {
            let prefix = std::env::current_exe().ok()?.parent()?.parent()?.to_owned();
            let is_pythons = ["pyvenv.cfg", "conda-meta"].iter().any(|mark| prefix.join(mark).exists());
            Some(prefix.join("bin/python3")).filter(|python| is_pythons && python.exists())
        };
        let asked = self.path.clone().or_else(installed_for).unwrap_or("python3".into());
        which::which(&asked).ok().and_then(|found| std::path::absolute(found).ok()).unwrap_or(asked)
    }
}

#[derive(Args)]
pub struct Run {
    /// Settings, which the flags override
    #[arg(value_name = "CONFIG.toml")]
    config: Option<PathBuf>,
    #[command(flatten)]
    pub environment: Environment,
    /// ppo, appo, impala, sac, td3, dqn or bc [default: ppo]
    #[arg(long, value_name = "A")]
    algo: Option<String>,
    /// Demonstrations for --algo bc: .npz files, or a Minari ID or folder
    #[arg(long, value_name = "DATA", num_args = 1..)]
    data: Vec<String>,
    /// Environment steps over all actors, as in 1M or 1e6
    #[arg(long, value_name = "N")]
    steps: Option<String>,
    /// The seed of the weights, the environments and the actions [default: 0]
    #[arg(long, value_name = "S")]
    seed: Option<String>,
    /// Environments in the whole run, whatever the number of actors
    #[arg(long, value_name = "N")]
    envs: Option<String>,
    /// Updates by which the actors' weights trail the learner's: 0, 1, … or free
    #[arg(long, value_name = "L")]
    lag: Option<String>,
    /// The learner's device: auto, cpu, cuda, cuda:N or cuda:GPU-<uuid> [default: auto]
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// End as `solved` once the mean return of the last 100 episodes reaches R
    #[arg(long, value_name = "R", allow_hyphen_values = true)]
    stop_at_return: Option<String>,
    /// Save and end as `stopped` after this long, as in 90s or 3h50m
    #[arg(long, value_name = "DURATION")]
    stop_after: Option<String>,
    /// Start from this run's policy, with a fresh optimiser and step count; {seed} becomes the seed
    #[arg(long, value_name = "RUN")]
    init_from: Option<String>,
    /// With --init-from, the policy that save.every kept at this step
    #[arg(long, value_name = "STEP", value_parser = steps)]
    at: Option<u64>,
    /// The run's folder; one that holds a run is resumed [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<String>,
    /// Serve Prometheus metrics at http://HOST:PORT/metrics
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics_listen: Option<Address>,
}

impl Run {
    pub fn settings(&self, place: &[String]) -> Result<Settings, Refusal> {
        self.complete(self.typed(place)?)
    }

    /// Fills in what follows from the seed and from `--at`.
    pub fn complete(&self, mut settings: Settings) -> Result<Settings, Refusal> {
        let seed = settings.get("seed").and_then(config::count).unwrap_or(0).to_string();
        let fill =
            |value: &toml::Value| value.as_str().map_or(value.clone(), |text| text.replace("{seed}", &seed).into());
        for key in ["init_from", "data"] {
            let filled = |value: &toml::Value| {
                value.as_array().map_or_else(|| fill(value), |all| all.iter().map(fill).collect::<Vec<_>>().into())
            };
            settings.get(key).map(filled).into_iter().for_each(|value| settings.set(key, value));
        }
        if let Some(step) = self.at {
            let Some(run) = settings.text("init_from") else {
                refuse!("--at picks the policy of --init-from, and there is none\n  fix: add --init-from RUN")
            };
            let file = troupe_runs::Folder(run.into()).saved_at(step)?;
            settings.set("init_from", file.to_string_lossy().as_ref().into());
        }
        Ok(settings)
    }

    pub fn typed(&self, place: &[String]) -> Result<Settings, Refusal> {
        let mut settings = match &self.config {
            Some(path) => read_config(path)?,
            None => Settings::default(),
        };
        self.environment.apply(&mut settings)?;
        for (key, text) in [
            ("steps", &self.steps),
            ("seed", &self.seed),
            ("envs", &self.envs),
            ("lag", &self.lag),
            ("stop_at_return", &self.stop_at_return),
        ] {
            text.iter().for_each(|text| settings.set_typed(key, text));
        }
        for (key, text) in [
            ("algo", &self.algo),
            ("device", &self.device),
            ("stop_after", &self.stop_after),
            ("init_from", &self.init_from),
            ("out", &self.out),
        ] {
            text.iter().for_each(|text| settings.set(key, text.as_str().into()));
        }
        for (key, list) in [("place", place), ("data", &self.data)].into_iter().filter(|(_, list)| !list.is_empty()) {
            settings.set(key, list.to_vec().into());
        }
        Ok(settings)
    }
}

/// A run's own `config.toml` also records how one command was run, which the next does not inherit.
fn read_config(path: &Path) -> Result<Settings, Refusal> {
    let mut settings = Settings::parse(&read(path, "the config")?, &path.display().to_string())?;
    if let Some(troupe_runs::Folder(folder)) = troupe_runs::Folder::of_config(path) {
        if let Some(limit) = settings.remove("stop_after").filter(|limit| limit.as_str() != Some("none")) {
            say::note(format_args!(
                "stop_after = {limit} in {} was for an earlier command, and is not used",
                path.display()
            ));
        }
        // The folder may be a copy, or have been named from another directory.
        if settings.text("out").is_some_and(|out| out != "auto") {
            settings.set("out", folder.to_string_lossy().as_ref().into());
        }
    }
    Ok(settings)
}

pub fn read(path: &Path, what: &str) -> Result<String, Refusal> {
    std::fs::read_to_string(path).map_err(|error| {
        Refusal(format!("cannot read {what} {}: {error}\n  fix: name a text file, saved as UTF-8", path.display()))
    })
}

#[derive(Args)]
pub struct Ranks {
    /// A role for some ranks, as in 2=learner:cuda:1 or 1-3=actor; the rest are actor:cpu
    #[arg(long, value_name = "RANKS=ROLE[:DEVICE]")]
    pub place: Vec<String>,
    /// How many local actors to start when there is no launcher [default: one for each core]
    #[arg(long, value_name = "N", value_parser = actor_count())]
    pub actors: Option<usize>,
}

#[derive(Args)]
pub struct Token {
    /// A file with the secret that learner and clients share [default: $TROUPE_TOKEN]
    #[arg(long, value_name = "F")]
    token_file: Option<PathBuf>,
}

impl Token {
    pub fn read(&self) -> Result<Option<String>, Refusal> {
        let (origin, text) = match (&self.token_file, std::env::var_os("TROUPE_TOKEN")) {
            (Some(path), _) => (path.display().to_string(), read(path, "the token file")?),
            (None, Some(value)) if !value.is_empty() => ("TROUPE_TOKEN".into(), value.to_string_lossy().into()),
            _ => return Ok(None),
        };
        let token = text.trim_start_matches('\u{feff}').trim();
        if !(1..=4096).contains(&token.len()) || !token.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
            refuse!(
                "the token in {origin} is not one line of 1 to 4096 printable ASCII characters\n  fix: make one with `openssl rand -hex 32`"
            );
        }
        Ok(Some(token.into()))
    }
}

#[derive(Args)]
pub struct Client {
    #[command(flatten)]
    token: Token,
    /// Use TLS, and trust only this PEM certificate authority
    #[arg(long, value_name = "F")]
    tls_ca: Option<PathBuf>,
}

impl Client {
    pub fn credentials(&self) -> Result<Credentials, Refusal> {
        let authority = self.tls_ca.as_deref().map(|path| read(path, "--tls-ca")).transpose()?;
        if authority.as_ref().is_some_and(|text| !text.contains("-----BEGIN CERTIFICATE-----")) {
            refuse!(
                "the file of --tls-ca holds no PEM certificate\n  fix: give the certificate that signed the learner's"
            );
        }
        Ok(Credentials { token: self.token.read()?, authority, server_name: None })
    }
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Train {
    #[command(flatten)]
    pub run: Run,
    #[command(flatten)]
    pub ranks: Ranks,
    /// Where the learner listens [default: a free port, on loopback unless the ranks are on several hosts]
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<Address>,
    #[command(flatten)]
    pub token: Token,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Sweep {
    /// A run for each of these seeds, as in 0-4 or 1,5,9
    #[arg(long, value_name = "LIST", conflicts_with = "seed")]
    pub seeds: Option<String>,
    /// A run for each of a key's values, as in train.lr=1e-3,3e-4 or network.hidden=[64],[64,64]
    #[arg(long, value_name = "KEY=A,B", value_parser = pair, num_args = 1..)]
    pub grid: Vec<(String, String)>,
    /// Runs at a time, which share out this machine's cores and GPUs
    #[arg(long, value_name = "N", default_value = "1", value_parser = actor_count(), conflicts_with = "only")]
    pub jobs: usize,
    /// Train only the run with this number, from 0, as one task of a Slurm array does
    #[arg(long, value_name = "I")]
    pub only: Option<usize>,
    /// Check every run, print each one's number and folder, and train none
    #[arg(long, conflicts_with = "only")]
    pub list: bool,
    #[command(flatten)]
    pub train: Train,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Learner {
    #[command(flatten)]
    pub run: Run,
    /// Where to listen; [::] is every interface, and port 0 picks a free one, which placement.json names
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50051")]
    pub listen: Address,
    /// Start once this many actors have joined
    #[arg(long, value_name = "N", default_value = "1", value_parser = actor_count())]
    pub actors: usize,
    #[command(flatten)]
    pub token: Token,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, value_name = "F", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The PEM key of --tls-cert
    #[arg(long, value_name = "F", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Listen beyond loopback with no token, so that anyone who reaches the port can join
    #[arg(long)]
    pub insecure: bool,
}

#[derive(Args)]
pub struct Actor {
    /// Where the learner listens, or will
    #[arg(long, value_name = "HOST:PORT")]
    pub learner: Address,
    /// Where the policy runs: cpu, auto, cuda, cuda:N or cuda:GPU-<uuid>
    #[arg(long, value_name = "D", default_value = "cpu")]
    pub device: DeviceSpec,
    #[command(flatten)]
    pub python: Python,
    /// How long to wait for a learner that has not yet answered
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = span)]
    pub wait: Span,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    pub ranks: Ranks,
    /// The learner's device: auto, cpu, cuda, cuda:N or cuda:GPU-<uuid>
    #[arg(long, value_name = "D", default_value = "auto")]
    pub device: DeviceSpec,
    #[command(flatten)]
    pub python: Python,
    /// Print one JSON document
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub environment: Environment,
}

#[derive(Args)]
pub struct Status {
    /// A run's folder
    #[arg(required_unless_present = "learner", conflicts_with = "learner")]
    pub run: Option<PathBuf>,
    /// Ask a running learner instead
    #[arg(long, value_name = "HOST:PORT")]
    pub learner: Option<Address>,
    #[command(flatten)]
    pub client: Client,
    /// Print one JSON document
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct PolicyFile {
    /// A run's folder, a policy file or a checkpoint
    pub run: PathBuf,
    /// The policy that save.every kept at this step
    #[arg(long, value_name = "STEP", value_parser = steps)]
    pub at: Option<u64>,
    /// Let a policy file from outside its run's folder run whatever code it names
    #[arg(long)]
    pub trust: bool,
}

#[derive(Args)]
pub struct OnePolicy {
    #[command(flatten)]
    pub file: PolicyFile,
    /// Which of several policies, by its name or an agent's
    #[arg(long, value_name = "NAME")]
    pub policy: Option<String>,
}

#[derive(Args)]
pub struct Play {
    #[command(flatten)]
    pub policy: PolicyFile,
    /// Episodes to play [default: the run's eval.episodes, 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=limits::EPISODES as u64))]
    pub episodes: Option<u64>,
    /// The run's own seed replays the episodes of its evaluations [default: one that gives other episodes]
    #[arg(long, value_name = "S")]
    pub seed: Option<u64>,
    /// Sample actions as in training, instead of taking the most likely one
    #[arg(long)]
    pub sample: bool,
    #[command(flatten)]
    pub environment: Environment,
}

#[derive(Args)]
pub struct Eval {
    #[command(flatten)]
    pub play: Play,
    /// In a game of several agents, take each seat in turn against `random` play, or another run's policy
    #[arg(long, value_name = "random|RUN")]
    pub opponent: Option<PathBuf>,
    /// Record the first episode as a .gif or, through ffmpeg, an .mp4
    #[arg(long, value_name = "FILE")]
    pub video: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Record {
    #[command(flatten)]
    pub play: Play,
    /// The file to write
    #[arg(long, value_name = "FILE.npz")]
    pub out: PathBuf,
}

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    pub policy: OnePolicy,
    /// The model to write
    #[arg(long, value_name = "FILE")]
    pub onnx: PathBuf,
    /// Make every Discrete and MultiDiscrete input and output an int64, whatever its space's dtype
    #[arg(long)]
    pub int64: bool,
    #[command(flatten)]
    pub python: Python,
}

#[derive(Args)]
pub struct Report {
    /// Runs' folders, or folders that have runs under them
    #[arg(required = true, value_name = "PATH")]
    pub runs: Vec<PathBuf>,
    /// Any number in metrics.jsonl, such as eval_return_mean or info.is_success [default: return_mean]
    #[arg(long, value_name = "NAME")]
    pub metric: Option<String>,
    /// The table to write, for a spreadsheet
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
    /// The figure to write: the metric by step
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
    /// The page to write
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Print each group's figures as one JSON document
    #[arg(long)]
    pub json: bool,
}
