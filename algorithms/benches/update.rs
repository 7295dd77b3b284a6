//! A whole update on one thread, with no process or socket. An element is a step.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use troupe_algorithms::trial::Trial;
use troupe_common::config::Config;
use troupe_common::space::{Space, Spaces};
use troupe_graph::Native;
use troupe_kernels::cpu::Cpu;
use troupe_policy::MakeEngine;

fn updates(criterion: &mut Criterion) {
    let engine: MakeEngine = &|plan, _| Ok(Box::new(Native::new(Cpu::new(1)?, plan)?));
    let vector = |n| Space::vector(&vec![-1.0; n], &vec![1.0; n]);
    let mut group = criterion.benchmark_group("update");
    group.throughput(Throughput::Elements(256 * 32));
    for (name, observation, action) in
        [("2 choices", 4, Space::discrete(2)), ("18 choices", 4, Space::discrete(18)), ("6 reals", 17, vector(6))]
    {
        for algo in ["ppo", "impala"] {
            let text = format!(
                "algo = '{algo}'\nenvs = 256\nrollout.length = 32\ntrain = {{ epochs = 4, minibatches = 4, lr = 1e-9 }}"
            );
            let config = Config::from_toml(&text, "the benchmark's config").unwrap();
            let trial = Trial::new(&Spaces::new(vector(observation), action.clone()), config, engine).unwrap();
            let mut trainer = trial.trainer(engine).unwrap();
            group.bench_function(format!("{algo}, {name}"), |run| run.iter(|| trial.update(&mut trainer).unwrap()));
        }
    }
}

criterion_group!(benches, updates);
criterion_main!(benches);
