//! The built-in environments, with their resets and the checks on each step. An element is a step.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use troupe_common::config::Config;
use troupe_common::seed::Rng;
use troupe_envs::{Environments, Group, Supplies};

const ENVS: u32 = 256;

fn steps(criterion: &mut Criterion) {
    let (supplies, mut rng) = (Supplies { python: "python3".into(), registered: Vec::new() }, Rng(0));
    let mut benchmarks = criterion.benchmark_group("step");
    benchmarks.throughput(Throughput::Elements(ENVS.into()));
    for env in ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1"] {
        let config = Config { env: env.into(), ..Config::default() };
        let mut environments = Environments::load(&config, &supplies, Default::default(), Default::default()).unwrap();
        let mut group = Group::new(0, (0..ENVS).collect(), Vec::new());
        environments.open(&mut [&mut group]);
        benchmarks.bench_function(env, |run| {
            run.iter(|| {
                group.policies[0].samples.fill_with(|| rng.below(2) as f32);
                environments.step(&mut [&mut group]);
                assert_eq!(group.fault, None);
            })
        });
    }
}

criterion_group!(benches, steps);
criterion_main!(benches);
