//! The CPU's kernels on one thread, at the sizes of the workloads. An element is a floating-point operation.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use rand::{Rng, SeedableRng};
use troupe_kernels::cpu::{Aligned, Cpu};
use troupe_kernels::{Activation, AdamStep, Affine, Convolution, Images, Kernels, Region, Weights, Window};

fn random(cpu: &Cpu, len: usize) -> Aligned<f32> {
    let (mut buffer, mut rng) = (cpu.alloc(len).unwrap(), rand::rngs::StdRng::seed_from_u64(0));
    buffer.fill_with(|| rng.random_range(-0.1..0.1));
    buffer
}

fn weights(cpu: &Cpu, layer: Affine) -> Weights<Cpu> {
    let mut weights = Weights { flat: random(cpu, layer.bias().end), packed: random(cpu, layer.bias().end) };
    cpu.pack(layer, &mut weights);
    weights
}

fn dense(criterion: &mut Criterion) {
    let (cpu, tanh) = (Cpu::new(1).unwrap(), Activation::Tanh);
    for (rows, inputs, outputs, by) in
        [(128, 4, 64, tanh), (128, 64, 64, tanh), (128, 64, 2, Activation::Identity), (64, 3136, 512, Activation::Relu)]
    {
        let (layer, from, to) =
            (Affine { offset: 0, inputs, outputs }, Region::new(rows, inputs), Region::new(rows, outputs));
        let [x, mut dx, dy, mut y, mut gradient] =
            [rows * inputs, rows * inputs, rows * outputs, rows * outputs, layer.bias().end]
                .map(|len| random(&cpu, len));
        let (weights, mut group) =
            (weights(&cpu, layer), criterion.benchmark_group(format!("dense {rows}x{inputs}x{outputs}")));
        let through = Some((if by == Activation::Identity { tanh } else { by }, from.of(&x)));
        group.throughput(Throughput::Elements((2 * rows * inputs * outputs) as u64));
        group.bench_function("forward", |run| {
            run.iter(|| cpu.affine(layer, &weights, from.of(&x), by, to.of_mut(&mut y)))
        });
        group.bench_function("weight gradient", |run| {
            run.iter(|| cpu.weight_gradient(layer, from.of(&x), to.of(&dy), &mut gradient))
        });
        group.bench_function("input gradient", |run| {
            run.iter(|| cpu.input_gradient(layer, &weights, to.of(&dy), false, through, from.of_mut(&mut dx)))
        });
    }
}

/// The three of the Nature CNN.
fn convolutions(criterion: &mut Criterion) {
    let cpu = Cpu::new(1).unwrap();
    for (side, channels, outputs, size, stride) in [(84, 4, 32, 8, 4), (20, 32, 64, 4, 2), (9, 64, 64, 3, 1)] {
        let window = Window { height: side, width: side, channels, size, stride };
        let layer = Affine { offset: 0, inputs: window.patch_len(), outputs };
        let (filters, weights) = (Convolution { window, layer }, weights(&cpu, layer));
        let count = cpu.appetite().spare_floats / filters.spare_floats();
        let (from, to) = (Region::new(count, window.image_len()), Region::new(count * window.positions(), outputs));
        let ([x, mut dx], [dy, mut y]) =
            ([(); 2].map(|()| random(&cpu, from.rows * from.cols)), [(); 2].map(|()| random(&cpu, to.rows * to.cols)));
        let (mut spare, mut gradient) = (random(&cpu, count * filters.spare_floats()), random(&cpu, layer.bias().end));
        let (maps, mut group) =
            (from.of(&x), criterion.benchmark_group(format!("convolution {side}x{side}x{channels}")));
        group.throughput(Throughput::Elements((2 * to.rows * layer.inputs * outputs) as u64));
        group.bench_function("forward", |run| {
            run.iter(|| cpu.convolve(filters, &weights, Images::Maps(maps), &mut spare, to.of_mut(&mut y)))
        });
        group.bench_function("weight gradient", |run| {
            run.iter(|| {
                cpu.convolution_weight_gradient(filters, Images::Maps(maps), &mut spare, to.of(&dy), &mut gradient)
            })
        });
        group.bench_function("input gradient", |run| {
            run.iter(|| {
                cpu.convolution_input_gradient(filters, &weights, to.of(&dy), &mut spare, maps, from.of_mut(&mut dx))
            })
        });
    }
}

/// What follows each minibatch. Here an element is a parameter.
fn optimiser(criterion: &mut Criterion) {
    let (cpu, layer) = (Cpu::new(1).unwrap(), Affine { offset: 0, inputs: 3136, outputs: 512 });
    let (len, mut weights, mut group) =
        (layer.bias().end, weights(&cpu, layer), criterion.benchmark_group("optimiser"));
    let (gradient, mut moments) = (random(&cpu, len), [(); 2].map(|()| cpu.alloc(len).unwrap()));
    let step =
        AdamStep { gradient_scale: 1.0, beta1: 0.9, beta2: 0.999, rate: 1e-6, root_correction: 1.0, epsilon: 1e-5 };
    group.throughput(Throughput::Elements(len as u64));
    group.bench_function("norm", |run| run.iter(|| cpu.sum_of_squares(&gradient)));
    group.bench_function("adam", |run| run.iter(|| cpu.adam(step, &gradient, &mut moments, &mut weights.flat)));
    group.bench_function("pack", |run| run.iter(|| cpu.pack(layer, &mut weights)));
}

criterion_group!(benches, dense, convolutions, optimiser);
criterion_main!(benches);
