//! The report as one page, with no script and nothing to fetch. maud escapes all that is put into it.

use std::collections::BTreeSet;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use troupe_common::say;

use super::chart::{Series, chart};
use super::{Group, Point, Run};

/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777"];

pub fn score(group: &Group) -> String {
    group.mean_and_deviation().map_or("unknown (no episode has ended)".into(), |(mean, deviation)| {
        format!("{} ± {}", say::number(mean), say::number(deviation))
    })
}

fn colour(position: usize) -> &'static str {
    COLOURS[position % COLOURS.len()]
}

fn name(position: usize, group: &Group) -> Markup {
    html! { span.key style={ "background:" (colour(position)) } {} (group.name) }
}

/// Returns of different environments do not belong on one axis.
fn curves(groups: &[Group], env: &str) -> Markup {
    let own = || groups.iter().enumerate().filter(|(_, group)| group.runs[0].config.env == env);
    let series = |point: fn(&Point) -> Option<(f64, f64)>| -> Vec<Series> {
        let curves =
            |group: &Group| group.runs.iter().map(|run| run.points.iter().filter_map(point).collect()).collect();
        own()
            .map(|(position, group)| Series { name: &group.name, colour: colour(position), curves: curves(group) })
            .collect()
    };
    html! {
        h2 { (env) }
        p { @for (position, group) in own() { span.legend { (name(position, group)) } " " } }
        div.charts {
            (chart("Return by step", "environment steps", &series(|point| Some((point.step, point.return_mean?)))))
            (chart("Return by time", "seconds", &series(|point| Some((point.seconds, point.return_mean?)))))
            (chart("Evaluation by step", "environment steps", &series(|point| Some((point.step, point.eval_return_mean?)))))
        }
    }
}

fn details(run: &Run) -> Markup {
    let (summary, placement) = (&run.status.summary, &run.status.placement);
    let on_gpus = placement.ranks.iter().filter(|member| member.gpu_uuid.is_some()).count();
    html! {
        td { (run.name) }
        td { (run.config.seed) }
        td.unfinished[run.is_unfinished()] { (summary.status) @if run.is_unfinished() { " (unfinished)" } }
        td { @if let Some(mean) = summary.return_mean { (say::number(mean)) } }
        td { (summary.steps) }
        td { (format!("{:.0}", summary.steps_per_s)) }
        td {
            details {
                summary { "learner on " (summary.device) "; " (placement.ranks.len()) " processes, " (on_gpus) " with a GPU" }
                "launcher: " (placement.launcher)
                @for member in &placement.ranks { br; (member.name()) ": " (member.role) " on " (member.device) " (" (member.why) ")" }
            }
        }
        td { (summary.error.as_deref().or(summary.bottleneck.as_deref()).unwrap_or_default()) }
    }
}

pub fn render(groups: &[Group]) -> Markup {
    let envs: BTreeSet<&str> = groups.iter().map(|group| group.runs[0].config.env.as_str()).collect();
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { "troupe report" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "troupe report" }
                p { "A return is the mean of the last 100 training episodes. Runs that differ only in seed are a group, drawn as their mean, with a band of one standard deviation on each side." }
                table {
                    tr { th { "group" } th { "runs" } th { "final return" } th { "best run" } }
                    @for (position, group) in groups.iter().enumerate() {
                        @let unfinished = group.runs.iter().filter(|run| run.is_unfinished()).count();
                        tr {
                            td { (name(position, group)) }
                            td { (group.runs.len()) @if unfinished > 0 { span.unfinished { " (" (unfinished) " unfinished)" } } }
                            td { (score(group)) }
                            td { (group.best().map_or("", |run| &run.name)) }
                        }
                    }
                }
                @for env in envs { (curves(groups, env)) }
                @if groups.len() > 1 {
                    h2 { "Settings that differ" }
                    table {
                        tr { th { "key" } @for (position, group) in groups.iter().enumerate() { th { (name(position, group)) } } }
                        @for key in groups[0].settings.keys() {
                            tr { td { (key) } @for group in groups { td { (group.settings[key]) } } }
                        }
                    }
                }
                h2 { "Runs" }
                table {
                    tr { @for heading in ["", "run", "seed", "status", "return", "steps", "steps/s", "placement", "bottleneck"] { th { (heading) } } }
                    @for (position, group) in groups.iter().enumerate() {
                        @for run in &group.runs { tr { td { span.key style={ "background:" (colour(position)) } {} } (details(run)) } }
                    }
                }
            }
        }
    }
}
