//! One group's trajectory and one version of the weights, to and from the wire.

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use troupe_common::space::{Dtype, Space, Spaces};
use troupe_common::trajectory::{Trajectory, TrajectoryShape, WeightsVersion};
use troupe_proto::{Weights, decode_trajectory, encode_trajectory};

fn trajectories(criterion: &mut Criterion) {
    let frames =
        Space::Box { dtype: Dtype::Uint8, shape: vec![4, 84, 84], low: vec![Some(0.0)], high: vec![Some(255.0)] };
    for (name, observation, envs, length) in
        [("cartpole", Space::vector(&[-1.0; 4], &[1.0; 4]), 16, 32), ("pong", frames, 1, 128)]
    {
        let steps = envs * length;
        let trajectory = Trajectory {
            observations: vec![0; (steps + envs) * observation.row_bytes()].into(),
            actions: vec![1.0; steps],
            log_probs: vec![-0.7; steps],
            rewards: vec![1.0; steps],
            terminated: vec![0; steps],
            truncated: vec![0; steps],
            ..Trajectory::default()
        };
        let shape = TrajectoryShape::new(&Spaces::new(observation, Space::discrete(2)), Vec::new(), length, 0);
        let (encoded, mut group) =
            (encode_trajectory(trajectory.clone(), WeightsVersion(0)), criterion.benchmark_group(name));
        group.throughput(Throughput::Bytes(encoded.len() as u64));
        group.bench_function("encode", |run| {
            run.iter_batched(
                || trajectory.clone(),
                |trajectory| encode_trajectory(trajectory, WeightsVersion(0)),
                BatchSize::PerIteration,
            )
        });
        group.bench_function("decode and check", |run| {
            run.iter(|| decode_trajectory(encoded.clone(), std::slice::from_ref(&shape), envs).unwrap())
        });
    }
}

/// As many as the Nature CNN has.
fn weights(criterion: &mut Criterion) {
    let (parameters, mut group) = (vec![0.5; 1_687_719], criterion.benchmark_group("weights"));
    let encoded = Weights::encode(WeightsVersion(0), &[[&parameters, &[], &[]]], Vec::new());
    group.throughput(Throughput::Bytes(encoded.len() as u64));
    group.bench_function("encode", |run| {
        run.iter(|| Weights::encode(WeightsVersion(0), &[[&parameters, &[], &[]]], Vec::new()))
    });
    group.bench_function("decode", |run| run.iter(|| Weights::decode(encoded.clone()).unwrap()));
}

criterion_group!(benches, trajectories, weights);
criterion_main!(benches);
