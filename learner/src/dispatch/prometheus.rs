//! A run's status as Prometheus's metrics.

use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use troupe_common::roles::Role;
use troupe_runs::Status;

pub fn page(Status { summary, placement }: &Status) -> String {
    let mut registry = Registry::with_prefix("troupe");
    for (name, help, count) in [
        ("steps", "Environment steps trained on", summary.steps),
        ("updates", "Updates done", summary.updates),
        ("episodes", "Episodes finished", summary.episodes),
        ("restarts", "Groups whose episodes were started again", summary.restarts),
        ("dropped", "Trajectories dropped for their age", summary.dropped),
    ] {
        registry.register(name, help, ConstCounter::new(count));
    }
    for (name, help, value) in [
        ("steps_per_second", "Steps a second since this learner started", summary.steps_per_s),
        ("return_mean", "Mean raw return of the last 100 episodes", summary.return_mean.unwrap_or(f64::NAN)),
        ("learner_wait", "Share of its time that the learner waits for actors", summary.learner_wait),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    let actors = placement.ranks.iter().filter(|member| member.role == Role::Actor).count();
    registry.register("actors", "Actors launched or connected", ConstGauge::new(actors as i64));
    let mut page = String::new();
    prometheus_client::encoding::text::encode(&mut page, &registry).expect("a string takes any text");
    page
}
