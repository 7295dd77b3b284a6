//! The child process that does a role's work, and what its supervisor starts it with.

use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use troupe_common::config::Config;
use troupe_common::error::exit_status;
use troupe_common::roles::Member;
use troupe_common::{process, say};
use troupe_envs::Supplies;
use troupe_launch::Sight;
use troupe_launch::control::Control;
use troupe_launch::supervisor::{Charge, End, Supervisor};
use troupe_learner::report::{Outcome, Summary};
use troupe_learner::{Claim, Listeners};
use troupe_policy::Use;

use crate::device::{self, Device};
use crate::{Troupe, probe};

#[derive(Serialize, Deserialize)]
struct Assignment {
    on_terminal: bool,
    job: Job,
}

#[derive(Serialize, Deserialize)]
enum Job {
    Learner { job: troupe_learner::Job, has_metrics: bool },
    Actor { job: troupe_actor::Job, python: PathBuf },
}

/// A supervisor acts before the other end of the wire gives up, so that a frozen role's environments
/// are gone before they are made again.
fn charge<'a>(
    member: &'a Member,
    sight: &Sight,
    timeout: Duration,
    threads: usize,
    handed: Vec<BorrowedFd<'a>>,
) -> Charge<'a> {
    let libraries = probe::loader_path(&sight.cuda.extra_folders).filter(|_| member.gpu_uuid.is_some());
    // candle's pool ignores affinity.
    let environment = libraries.into_iter().chain([("RAYON_NUM_THREADS", threads.to_string().into())]).collect();
    Charge { member, environment, handed, silence: timeout.mul_f64(0.8) }
}

/// Returns the exit status. The port and the folder are let go on return.
pub fn supervise_learner(
    supervisor: &Supervisor,
    job: troupe_learner::Job,
    claim: Claim,
    listeners: Listeners,
    sight: &Sight,
) -> Result<u8> {
    let (config, member) = (&claim.config, job.placement.learner().expect("a placement has a learner").clone());
    say::note(format_args!(
        "{} with {} (preset {}), {} × {} steps an update, lag {}, seed {}; listening on {}; writing to {}",
        config.env,
        format!("{:?}", config.algo).to_uppercase(),
        config.preset,
        say::count(config.envs, "environment"),
        config.rollout.length,
        config.lag,
        config.seed,
        job.placement.address,
        claim.folder.display()
    ));
    let handed = [claim.lock.as_fd(), listeners.grpc.as_fd()]
        .into_iter()
        .chain(listeners.metrics.as_ref().map(AsFd::as_fd))
        .collect();
    let charge = charge(&member, sight, config.timeout.learner.0, device::learner_threads(config), handed);
    let job = Job::Learner { job, has_metrics: listeners.metrics.is_some() };
    match supervisor.run(&charge, &Assignment { on_terminal: say::on_terminal(), job })? {
        End::Exited(2) if config.out.is_none() && !troupe_learner::has_work(&claim.folder) => {
            // The folder was made for this run alone, and a refused run has nothing to keep.
            let _ = std::fs::remove_dir_all(&claim.folder);
            Ok(2)
        }
        End::Exited(status) | End::Stopped(status) => Ok(status),
        End::GaveUp(how) => {
            let error = anyhow!(
                "{}: the learner keeps dying: {how}\n  fix: if it was killed for memory, lower --envs or rollout.length",
                member.name()
            );
            Summary::record_failure(&claim.folder, &error)?;
            Err(error)
        }
    }
}

pub fn supervise_actor(
    supervisor: &Supervisor,
    job: &troupe_actor::Job,
    python: PathBuf,
    timeout: Duration,
    sight: &Sight,
) -> Result<End> {
    let assignment = Assignment { on_terminal: say::on_terminal(), job: Job::Actor { job: job.clone(), python } };
    supervisor.run(&charge(&job.member, sight, timeout, 1, Vec::new()), &assignment)
}

pub fn main(program: &Troupe) -> Result<u8> {
    let heeds_warning =
        |assignment: &Assignment| !matches!(&assignment.job, Job::Actor { job, .. } if job.member.rank.is_some());
    let (control, Assignment { on_terminal, job }) = Control::attach(heeds_warning)?;
    say::set_terminal(on_terminal);
    process::prefer_throughput();
    let was_cut_short = match job {
        Job::Learner { job, has_metrics } => learn(program, &job, has_metrics, &control),
        Job::Actor { job, python } => act(program, job, python, &control).map(|()| true),
    };
    let status = match (was_cut_short, control.stop.get()) {
        (Ok(true), Some(signal)) => 128 + signal,
        (Ok(_), _) => 0,
        (Err(error), _) => {
            say::error(&error);
            exit_status(&error)
        }
    };
    control.done();
    Ok(status)
}

/// Whether the run was stopped before its end.
fn learn(program: &Troupe, job: &troupe_learner::Job, has_metrics: bool, control: &Control) -> Result<bool> {
    let (config, member) = (
        Config::from_toml(&job.config, "the run's config")?,
        job.placement.learner().expect("a placement has a learner"),
    );
    let listener = |position| process::handed(position).map(TcpListener::from);
    let listeners = Listeners { grpc: listener(2)?, metrics: has_metrics.then(|| listener(3)).transpose()? };
    let device = Device::of(member);
    let equipment = troupe_learner::Equipment {
        blueprints: &program.networks,
        backend: &|network, purpose| device.backend(&config, network, purpose),
        check_device: &|| Ok(device.gpu().map(drop)?),
        stop: control.stop.clone(),
        progress: &|| control.progress(),
    };
    let summary = troupe_learner::run(job, listeners, &equipment)?;
    if let Some(advice) = &summary.bottleneck {
        say::note(format_args!("speed: {advice}"));
    }
    say::result(crate::status::result_line(&summary, &job.folder));
    Ok(summary.status == Outcome::Stopped)
}

fn act(program: &Troupe, job: troupe_actor::Job, python: PathBuf, control: &Control) -> Result<()> {
    let member = job.member.clone();
    let device = Device::of(&member);
    let equipment = troupe_actor::Equipment {
        supplies: Supplies { python, registered: program.envs.clone() },
        blueprints: &program.networks,
        backend: &|config, network| device.backend(config, network, Use::Acting),
        stop: control.stop.clone(),
        progress: &|| control.progress(),
    };
    troupe_actor::run(job, &equipment)
}
