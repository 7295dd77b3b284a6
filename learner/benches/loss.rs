//! The losses and their gradients, for one block. An element is a step.

#[allow(dead_code, unused_imports, reason = "the file's own tests come with it, and do not run here")]
#[path = "../src/algorithm/loss.rs"]
mod loss;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use troupe_common::actions::ActionLayout;
use troupe_common::seed::Rng;
use troupe_common::space::{Space, Spaces};
use troupe_policy::{Block, Distribution};

use self::loss::{Loss, Objective, Sample};

const ROWS: usize = 128;

fn losses(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("loss");
    group.throughput(Throughput::Elements(ROWS as u64));
    let spaces = [
        ("2 choices", Space::discrete(2)),
        ("18 choices", Space::discrete(18)),
        ("6 reals", Space::vector(&[-1.0; 6], &[1.0; 6])),
    ];
    for (name, action) in spaces {
        let (layout, mut rng) = (ActionLayout::new(&Spaces::new(Space::discrete(1), action)), Rng(0));
        let (distribution, mut actions) = (Distribution::new(&layout), vec![0.0; ROWS * layout.width()]);
        let outputs: Vec<f32> = (0..ROWS * (distribution.width + 1)).map(|_| rng.normal()).collect();
        let sample = |(outputs, action)| Sample {
            log_prob: distribution.sample(outputs, &[], &mut rng, action) + 0.2 * rng.normal(),
            advantage: rng.normal(),
            target: rng.normal(),
            value: rng.normal(),
        };
        let samples: Vec<_> =
            outputs.chunks(distribution.width + 1).zip(actions.chunks_mut(layout.width())).map(sample).collect();
        let (rows, mut gradients) = ((0..ROWS as u32).collect::<Vec<_>>(), outputs.clone());
        for (algorithm, objective) in [("PPO", Objective::Clipped(0.2)), ("IMPALA", Objective::Truncated)] {
            let loss = Loss {
                distribution: &distribution,
                samples: &samples,
                actions: &actions,
                masks: &[],
                objective,
                value_coef: 0.5,
                value_clip: None,
                entropy_coef: 0.01,
                advantage_mean: 0.0,
                advantage_scale: 1.0,
                rows: ROWS,
            };
            group.bench_function(format!("{algorithm}, {name}"), |run| {
                run.iter(|| loss.apply(Block { rows: &rows, outputs: &outputs, gradients: &mut gradients }))
            });
        }
    }
}

criterion_group!(benches, losses);
criterion_main!(benches);
