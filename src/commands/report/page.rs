//! The report as one page, with no script and nothing to fetch, and as one figure. maud escapes all that is put into them.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use troupe_common::say;

use super::chart::{SIZE, Series, Style, chart, text};
use super::groups::Group;
use super::runs::{Point, Run};
use super::{Report, table};

const BANDS: &str = "Lines are means over runs, and bands their 95% confidence intervals by Student's t.";
const BY_STEP: (&str, fn(&Point) -> f64) = ("environment steps", |point| point.step);
const BY_TIME: (&str, fn(&Point) -> f64) = ("seconds", |point| point.seconds);
/// The height of a line of text in the figure.
const LINE: usize = 18;

impl Report<'_> {
    /// A method looks the same on every task.
    fn style(&self, group: &Group) -> Style {
        let first = self.groups.iter().position(|own| own.method == group.method).unwrap_or(0);
        Style(self.groups[..first].iter().map(|own| &own.method).collect::<std::collections::BTreeSet<_>>().len())
    }

    fn name(&self, group: &Group) -> Markup {
        html! { svg.key viewBox="0 0 24 10" { (self.style(group).line("0,5 24,5", &group.name)) } (group.name) }
    }

    /// Scores on different environments do not belong on one axis.
    fn of(&self, env: &str) -> Vec<&Group> {
        self.groups.iter().filter(|group| group.env() == env).collect()
    }

    fn chart(
        &self,
        env: &str,
        (metric, heading): (&str, &str),
        (axis, x): (&str, fn(&Point) -> f64),
    ) -> Option<Markup> {
        let curve = |run: &Run| Some(run.curves.get(metric)?.iter().map(|point| (x(point), point.value)).collect());
        let series = self.of(env).into_iter().map(|group| Series {
            name: &group.name,
            style: self.style(group),
            curves: group.runs.iter().filter_map(curve).collect(),
        });
        chart(axis, heading, &series.collect::<Vec<_>>())
    }
}

/// The report's metric by step, in a panel for each environment.
pub fn figure(report: &Report) -> Markup {
    let envs = report.envs();
    let across = envs.len().isqrt().max(envs.len().min(2));
    let longest = report.groups.iter().map(|group| group.method.chars().count()).max().unwrap_or(0);
    let width = SIZE[0].max(110 + 7 * longest);
    let height = 2 * LINE + SIZE[1] + LINE * envs.iter().map(|env| report.of(env).len()).max().unwrap_or(0) + LINE / 2;
    let whole = [across * width, envs.len().div_ceil(across) * height + 2 * LINE];
    html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(whole[0]) height=(whole[1]) viewBox={ "0 0 " (whole[0]) " " (whole[1]) }
            font-family="sans-serif" font-size="12" color="black" {
            rect width=(whole[0]) height=(whole[1]) fill="white" {}
            @for (position, env) in envs.iter().enumerate() {
                g transform={ "translate(" (position % across * width) " " (position / across * height + 2 * LINE) ")" } {
                    text x="70" y="-8" font-size="14" font-weight="bold" { (text(env)) }
                    @if let Some(chart) = report.chart(env, report.columns[0], BY_STEP) { (chart) }
                    @for (group, y) in report.of(env).into_iter().zip((SIZE[1] + LINE / 2..).step_by(LINE)) {
                        (report.style(group).line(&format!("70,{y} 94,{y}"), &group.name))
                        text x="100" y=(y + 4) {
                            (text(&group.method)) " (" (say::count(group.values(report.metric()).len(), "run")) ")"
                        }
                    }
                }
            }
            text x="70" y=(whole[1] - LINE / 2) fill="#555" font-size="11" { (BANDS) }
        }
    }
}

/// A metric that goes by its own name keeps its case.
fn heading((name, words): (&str, &str)) -> String {
    if name == words { words.into() } else { words[..1].to_uppercase() + &words[1..] }
}

fn curves(report: &Report, env: &str) -> Markup {
    let first = report.columns[0];
    let others = report.columns[1..].iter().map(|&column| (column, BY_STEP));
    html! {
        h2 { (env) }
        p { @for group in report.of(env) { span.legend { (report.name(group)) } " " } }
        div.charts {
            @for (column, axis) in [(first, BY_STEP), (first, BY_TIME)].into_iter().chain(others) {
                @if let Some(chart) = report.chart(env, column, axis) {
                    svg viewBox={ "0 0 " (SIZE[0]) " " (SIZE[1]) } role="img" aria-label={ (heading(column)) " by " (axis.0) } { (chart) }
                }
            }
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

pub fn render(report: &Report) -> Markup {
    let groups = report.groups;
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
                p { "The seeds of one experiment are a group. A return is the mean of the last 100 training episodes. " (table::INTERVALS) " " (BANDS) }
                table {
                    tr { th { "group" } th { "runs" } @for (_, heading) in &report.columns { th { (heading) } } th { "best run" } }
                    @for group in groups {
                        tr {
                            td { (report.name(group)) }
                            td.unfinished[group.unfinished() > 0] { (table::runs_cell(group)) }
                            @for (metric, _) in &report.columns { td.figure { (table::cell(group, metric)) } }
                            td { (group.best(report.metric()).map_or("", |run| &run.name)) }
                        }
                    }
                }
                @for omission in report.omissions() { p { (omission) } }
                @if !report.across_tasks.methods.is_empty() {
                    h2 { "Across tasks" }
                    p { (table::ACROSS_TASKS) }
                    table { @for (name, estimate) in &report.across_tasks.methods { tr { td { (name) } td.figure { (estimate) } } } }
                }
                @for env in report.envs() { (curves(report, env)) }
                @if groups.len() > 1 {
                    h2 { "Settings that differ" }
                    table {
                        tr { th { "key" } @for group in groups { th { (report.name(group)) } } }
                        @for key in groups[0].settings.keys() {
                            tr { td { (key) } @for group in groups { td { (group.settings[key]) } } }
                        }
                    }
                }
                h2 { "Runs" }
                table {
                    tr { @for heading in ["run", "seed", "status", "return", "steps", "steps/s", "placement", "bottleneck"] { th { (heading) } } }
                    @for run in groups.iter().flat_map(|group| &group.runs) { tr { (details(run)) } }
                }
            }
        }
    }
}
