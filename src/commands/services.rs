//! `troupe learner` and `troupe actor`: one role each, found by address and not through a launcher.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Result, bail};
use troupe_common::config::Config;
use troupe_common::error::Refusal;
use troupe_common::roles::{DeviceSpec, Member, Role};
use troupe_common::{private, refusal, refuse, say};
use troupe_launch::supervisor::{End, Supervisor};
use troupe_launch::{Cuda, Hardware, Launcher, PlacementRequest};
use troupe_learner::Security;
use troupe_proto::Identity;
use troupe_runs::Placement;

use crate::commands::train::{self, Prepared};
use crate::roles::role::Stage;
use crate::roles::{device, probe, role};
use crate::{Troupe, cli};

/// Places this process by the rule that places a learner among ranks.
fn place_alone(placement_request: &PlacementRequest, python: &Path) -> Result<(Member, Hardware), Refusal> {
    let wants_gpu = *placement_request.device != DeviceSpec::Cpu || !placement_request.place.is_empty();
    let hardware = Hardware::here(if wants_gpu { probe::look(python) } else { Cuda::default() }, None);
    let placed = troupe_launch::place(std::slice::from_ref(&hardware), placement_request);
    Ok((placed.map_err(|unplaced| unplaced.refusal)?.remove(0), hardware))
}

pub fn learner(program: &Troupe, options: &cli::Learner, launcher: Option<&Launcher>) -> Result<u8> {
    match launcher {
        Some(Launcher { rank: 1.., .. }) => return Ok(0),
        Some(launcher) if launcher.has_others() => {
            refuse!("each of the launcher's ranks would be a learner\n  fix: use `troupe train` under a launcher")
        }
        _ => {}
    }
    let (started, settings) = (SystemTime::now(), options.run.settings(program, &[])?);
    let (config, token) = (settings.resolve()?, options.token.read()?);
    if !config.place.is_empty() {
        say::note("`place` has no effect here: it is for `troupe train`, and this learner uses `device`");
    }
    let placement_request =
        PlacementRequest { device: &config.device, place: &[], cpu_only: device::cpu_only(&config), is_alone: true };
    let python = options.run.environment.python.resolve();
    let (member, hardware) = place_alone(&placement_request, &python)?;
    let identity = options.tls_cert.as_deref().zip(options.tls_key.as_deref()).map(identity).transpose()?;
    let listeners = train::bind(&options.listen.0, &options.run)?;
    if token.is_none() && !options.insecure && !train::local_address(&listeners).ip().is_loopback() {
        refuse!(
            "{} can be reached from other hosts, and there is no token, so anyone could join the run\n  \
             fix: give one with --token-file or TROUPE_TOKEN, or accept that with --insecure",
            options.listen
        );
    }
    let is_open_to_all = options.insecure && token.is_none();
    let token =
        match token {
            // This user's clients on this host still use it for TLS.
            None if is_open_to_all => cli::users_token().ok(),
            None => {
                let file = private::path(private::TOKEN);
                Some(cli::users_token().inspect(|_| {
                    say::note(format_args!("only actors with the token in {} can join", file.display()))
                })?)
            }
            given => given,
        };
    let security = Security { token, is_open_to_all, identity, takes_plain_text: options.insecure };
    let supervisor = Supervisor::new(launcher)?;
    let placement = Placement { launcher: "none".into(), address: String::new(), ranks: vec![member] };
    let Stage { job, claim, listeners } =
        match Stage::set(program, (&settings, &config), &python, listeners, placement, started)? {
            Prepared::Ready(stage) => *stage,
            Prepared::Done(line) => return say::result(line).map(|()| 0),
        };
    if let Security { token: Some(token), identity: None, .. } = &security {
        claim.folder.write_authority(&Identity::authority_of(token)?).map_err(Refusal::of)?;
    }
    let ranks = &job.placement.ranks;
    train::explain(ranks, std::slice::from_ref(&hardware), 0, &placement_request);
    let spares = troupe_launch::spares(&ranks[0], ranks, &hardware, &placement_request);
    let job = troupe_learner::Job { actors: options.actors, security, ..job };
    role::supervise_learner(&supervisor, Stage { job, claim, listeners }, &python, &hardware, &spares)
}

fn identity((certificate, key): (&Path, &Path)) -> Result<Identity, Refusal> {
    let identity = Identity { certificate: cli::read(certificate, "--tls-cert")?, key: cli::read(key, "--tls-key")? };
    troupe_learner::check_identity(&identity).map_err(|error| -> Refusal {
        refusal!(
            "cannot use --tls-cert and --tls-key: {}\n  fix: give a PEM certificate and its own key",
            error.root_cause()
        )
    })?;
    Ok(identity)
}

pub fn actor(options: &cli::Actor, launcher: Option<&Launcher>) -> Result<u8> {
    let (credentials, python) = (options.client.credentials(&options.learner)?, options.python.resolve());
    let placement_request = PlacementRequest { device: &options.device, place: &[], cpu_only: None, is_alone: true };
    let (member, hardware) = place_alone(&placement_request, &python)?;
    if options.device != DeviceSpec::Cpu {
        say::note(format_args!(
            "this actor runs its policy on {}: {}",
            member.device,
            member.gpu_uuid.as_ref().unwrap_or(&member.why)
        ));
    }
    let member = Member { rank: None, role: Role::Actor, ..member };
    let spares = troupe_launch::spares(&member, std::slice::from_ref(&member), &hardware, &placement_request);
    let job = troupe_actor::Job {
        addresses: vec![options.learner.clone()],
        credentials,
        member,
        patience: options.wait,
        resignation: None,
    };
    match role::supervise_actor(
        &Supervisor::new(launcher)?,
        &job,
        &python,
        Config::default().timeout.actor.0,
        &hardware,
        &spares,
    )? {
        End::Exited(status) | End::Stopped(status) => Ok(status),
        End::GaveUp(how) => bail!(
            "the actor on {} keeps dying: {how}\n  fix: see its output above; `troupe check --env` runs the environment by itself",
            hardware.host
        ),
    }
}
