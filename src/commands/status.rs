//! `troupe status`, and the line that a run ends with.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use troupe_common::error::Refusal;
use troupe_common::roles::Role;
use troupe_common::{refuse, say};
use troupe_proto::v1::StatusRequest;
use troupe_proto::{Address, Credentials};
use troupe_runs::{Folder, Status, Summary};

use crate::cli;

pub fn result_line(summary: &Summary, folder: &Folder) -> String {
    let mean = summary
        .return_mean
        .map_or("no return yet (no episode has ended)".into(), |mean| format!("mean return {}", say::number(mean)));
    let mean = Some(mean).filter(|_| !summary.scores.replace_return());
    let mean = mean.into_iter().chain(summary.scores.phrases()).collect::<Vec<_>>().join(", ");
    let Summary { status, steps, seconds, steps_per_s, .. } = summary;
    let waived: Vec<String> = summary.waived.iter().map(ToString::to_string).collect();
    let waived = if waived.is_empty() { String::new() } else { format!("; waived: {}", waived.join(", ")) };
    format!("{status}: {mean} after {steps} steps in {seconds:.1} s ({steps_per_s:.0} steps/s){waived}; see {folder}")
}

fn ask(address: &Address, credentials: &Credentials) -> Result<Status> {
    let call = async {
        let reply =
            troupe_proto::connect(address, credentials).await?.status(credentials.request(StatusRequest {})?).await;
        match reply {
            Ok(reply) => Ok(serde_json::from_str(&reply.get_ref().json)?),
            Err(status) if status.code() == tonic::Code::Unauthenticated => {
                refuse!("the learner at {address} refuses: {}", status.message())
            }
            Err(status) => Err(anyhow!("{}", status.message())),
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let answer = runtime
        .block_on(async { tokio::time::timeout(Duration::from_secs(10), call).await.context("no answer in 10 s")? });
    runtime.shutdown_background();
    answer.map_err(|error: anyhow::Error| match credentials.explain_tls(&error) {
        _ if error.is::<Refusal>() => error,
        Some(why) => Refusal(format!("the learner at {address} refuses: {why}")).into(),
        None => anyhow!(
            "cannot reach a learner at {address}: {}\n  fix: check the address and --tls-ca, or name the run's folder",
            error.root_cause()
        ),
    })
}

pub fn main(options: &cli::Status) -> Result<u8> {
    let status = match (&options.learner, &options.run) {
        (Some(address), _) => ask(address, &options.client.credentials(address)?)?,
        (None, folder) => Status::of_folder(&Folder(folder.clone().expect("clap wants one of the two")))
            .map_err(|error| Refusal(format!("{error:#}\n  fix: name a run's folder")))?,
    };
    if options.json {
        return say::result(serde_json::to_string_pretty(&status)?).map(|()| 0);
    }
    let (summary, ranks) = (&status.summary, &status.placement.ranks);
    let actors = ranks.iter().filter(|member| member.role == Role::Actor).count();
    let mut lines = vec![
        format!("{}: {} on {}", summary.status, summary.env, summary.device),
        troupe_learner::progress_line(summary, actors),
    ];
    for (label, text) in [
        ("error", &summary.error),
        ("waiting for", &summary.waiting_for),
        ("bottleneck", &summary.bottleneck),
        ("not learning", &summary.not_learning),
    ] {
        lines.extend(text.as_ref().map(|text| format!("{label}: {text}")));
    }
    lines.push(format!("environment restarts: {}; dropped trajectories: {}", summary.restarts, summary.dropped));
    lines.extend(summary.actors.iter().map(|actor| format!("  {}: {} steps", actor.name, actor.steps)));
    say::result(lines.join("\n")).map(|()| 0)
}
