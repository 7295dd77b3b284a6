//! `troupe doctor`: what `train` would see and decide, with no GPU context opened and no file written.

use std::fmt::Write;

use anyhow::Result;
use serde_json::{Value, json};
use troupe_common::config::{Config, Settings};
use troupe_common::error::Refusal;
use troupe_common::roles::{Member, Rank};
use troupe_common::say;
use troupe_launch::{Hardware, Launcher, Library, Problem, Unplaced, World, mpi_library};

use crate::cli;
use crate::roles::meeting::{Meeting, Request, launcher_name};
use crate::roles::probe;

pub fn main(options: &cli::Doctor, launcher: Option<&Launcher>) -> Result<u8> {
    let mut settings = Settings::default();
    settings.set("device", options.device.to_string().into());
    settings.set("place", options.ranks.place.clone().into());
    let (python, is_first) = (options.python.resolve(), launcher.is_none_or(|launcher| launcher.rank == 0));
    let mut ranks = 1;
    let (all_hardware, placed) = match World::join(launcher, Config::default().timeout.start.0)? {
        Some(world) => {
            ranks = world.size;
            let request = Request { settings: settings.to_toml(), python, actors: options.ranks.actors };
            match Meeting::hold(&world, launcher, Some(Ok(request)), true)? {
                Ok(meeting) => (meeting.all_hardware.clone(), meeting.place()),
                Err(refusal) => (Vec::new(), Err(refusal.into())),
            }
        }
        None if !is_first => return Ok(0),
        None => {
            let (what, fix) = launcher.expect("only ranks can fail to meet").mismatch(mpi_library().as_deref());
            (vec![Hardware::here(probe::look(&python), None)], Err(Refusal(format!("{what}\n  fix: {fix}")).into()))
        }
    };
    if !is_first {
        return Ok(0);
    }
    // With no launcher, all roles see what this process does.
    let distinct = &all_hardware[..all_hardware.len().min(ranks)];
    let mut problems: Vec<Problem> = distinct
        .iter()
        .enumerate()
        .flat_map(|(rank, hardware)| troupe_launch::problems(Rank(rank), hardware))
        .collect();
    if let Err(Unplaced { rank, refusal }) = &placed {
        let (what, fix) = refusal.cause_and_fix();
        problems.insert(0, Problem { rank: *rank, what: what.into(), fix: fix.into(), is_about_gpu: false });
    }
    let members = placed.as_deref().ok();
    if options.json {
        let ranks: Vec<Value> = all_hardware
            .iter()
            .enumerate()
            .map(|(rank, hardware)| rank_json(rank, hardware, members.map(|members| &members[rank])))
            .collect();
        say::result(format_args!(
            "{:#}",
            json!({ "launcher": launcher_name(launcher), "mpi": mpi_library(), "ranks": ranks, "problems": problems })
        ))?;
    } else {
        say::result(report(
            launcher,
            distinct,
            members.map(|members| troupe_launch::table(members, &all_hardware)),
            &problems,
        )?)?;
    }
    Ok(placed.map(|_| 0).map_err(|unplaced| unplaced.refusal)?)
}

fn rank_json(rank: usize, hardware: &Hardware, member: Option<&Member>) -> Value {
    json!({
        "rank": rank,
        "host": hardware.host,
        "pid": null,
        "role": member.map(|member| member.role),
        "device": member.map(|member| &member.device),
        "gpu_uuid": member.and_then(|member| member.gpu_uuid.as_ref()),
        "why": member.map(|member| &member.why),
        "cores": hardware.cores,
        "mask": hardware.mask,
        "gpus": hardware.cuda.gpus,
        "driver": hardware.cuda.driver,
        "driver_error": hardware.cuda.error,
        "cublas": hardware.cuda.cublas,
        "nvrtc": hardware.cuda.nvrtc,
    })
}

fn describe(hardware: &Hardware) -> Result<String> {
    let mask = hardware.mask.as_ref().map_or("unset".into(), |mask| format!("{mask:?}"));
    let mut text = format!(
        "on {}: {}, CUDA_VISIBLE_DEVICES {mask}, {}",
        hardware.host,
        say::count(hardware.cores, "core"),
        say::count(hardware.cuda.gpus.len(), "GPU")
    );
    for (index, gpu) in hardware.cuda.gpus.iter().enumerate() {
        write!(text, "\n  cuda:{index}  {}, {}, {}", gpu.name, say::bytes(gpu.memory as u64), gpu.uuid)?;
    }
    for (name, library) in
        [("driver", &hardware.cuda.driver), ("cuBLAS", &hardware.cuda.cublas), ("NVRTC ", &hardware.cuda.nvrtc)]
    {
        if let Some(Library { path, version, .. }) = library {
            write!(text, "\n  {name}  {}, {path}", version.as_deref().unwrap_or("no version"))?;
        }
    }
    Ok(text)
}

/// `rank 2`, or `ranks 0, 1, 3`, for each distinct text in turn.
fn grouped(items: impl Iterator<Item = (usize, String)>) -> Vec<(String, String)> {
    let mut groups: Vec<(Vec<String>, String)> = Vec::new();
    for (rank, text) in items {
        match groups.iter_mut().find(|(_, known)| *known == text) {
            Some((ranks, _)) => ranks.push(rank.to_string()),
            None => groups.push((vec![rank.to_string()], text)),
        }
    }
    groups
        .into_iter()
        .map(|(ranks, text)| (format!("rank{} {}", if ranks.len() > 1 { "s" } else { "" }, ranks.join(", ")), text))
        .collect()
}

/// With no table, the first problem is the refusal, which is printed as an error.
fn report(
    launcher: Option<&Launcher>,
    all_hardware: &[Hardware],
    table: Option<String>,
    problems: &[Problem],
) -> Result<String> {
    let mut text = format!("launcher: {}; {}\n", launcher_name(launcher), troupe_launch::mpi_build());
    let described = all_hardware.iter().map(describe).collect::<Result<Vec<_>>>()?;
    let named = |ranks: String| if launcher.is_some() { ranks } else { "this process".into() };
    for (ranks, description) in grouped(described.into_iter().enumerate()) {
        write!(text, "\n{} {description}", named(ranks))?;
    }
    let problems = problems.iter().skip(usize::from(table.is_none()));
    table.iter().try_for_each(|table| write!(text, "\n\n{table}"))?;
    for (ranks, problem) in
        grouped(problems.map(|problem| (problem.rank.0, format!("{}\n  fix: {}", problem.what, problem.fix))))
    {
        write!(text, "\n\nproblem in {}: {problem}", named(ranks))?;
    }
    Ok(text)
}
