//! The CPU's kernels on one thread, at the sizes of the workloads. An element is a floating-point operation.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use rand::{Rng, SeedableRng};
use troupe_kernels::cpu::{Aligned, Cpu};
use troupe_kernels::rows::Totals;
use troupe_kernels::{Activation, AdamStep, Affine, Buffer, Convolution, Images, Kernels, Weights, Window};

fn random(cpu: &Cpu, len: usize) -> Aligned {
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
        let layer = Affine::new(0, inputs, outputs);
        let [x, mut dx, dy, mut y, mut gradient] =
            [rows * inputs, rows * inputs, rows * outputs, rows * outputs, layer.bias().end]
                .map(|len| random(&cpu, len));
        let (weights, mut group) =
            (weights(&cpu, layer), criterion.benchmark_group(format!("dense {rows}x{inputs}x{outputs}")));
        let through = Some((if by == Activation::Identity { tanh } else { by }, x.words().table(inputs)));
        group.throughput(Throughput::Elements((2 * rows * inputs * outputs) as u64));
        group.bench_function("forward", |run| {
            run.iter(|| cpu.affine(layer, &weights, x.words().table(inputs), by, y.words_mut().table(outputs)))
        });
        group.bench_function("weight gradient", |run| {
            run.iter(|| {
                cpu.weight_gradient(
                    layer,
                    x.words().table(inputs),
                    dy.words().table(outputs),
                    true,
                    gradient.words_mut(),
                )
            })
        });
        group.bench_function("input gradient", |run| {
            run.iter(|| {
                cpu.input_gradient(
                    layer,
                    &weights,
                    dy.words().table(outputs),
                    false,
                    through,
                    dx.words_mut().table(inputs),
                )
            })
        });
    }
}

/// The three of the Nature CNN.
fn convolutions(criterion: &mut Criterion) {
    let cpu = Cpu::new(1).unwrap();
    for (side, channels, outputs, size, stride) in [(84, 4, 32, 8, 4), (20, 32, 64, 4, 2), (9, 64, 64, 3, 1)] {
        let window = Window { height: side, width: side, channels, size, stride };
        let layer = Affine::new(0, window.patch_len(), outputs);
        let (filters, weights) = (Convolution { window, layer }, weights(&cpu, layer));
        let count = cpu.capacity().spare_words / filters.spare_words();
        let inputs = window.image_len();
        let rows = count * window.positions();
        let ([x, mut dx], [dy, mut y]) =
            ([(); 2].map(|()| random(&cpu, count * inputs)), [(); 2].map(|()| random(&cpu, rows * outputs)));
        let (mut spare, mut gradient) = (random(&cpu, count * filters.spare_words()), random(&cpu, layer.bias().end));
        let (maps, mut group) =
            (x.words().table(inputs), criterion.benchmark_group(format!("convolution {side}x{side}x{channels}")));
        group.throughput(Throughput::Elements((2 * rows * layer.inputs * outputs) as u64));
        group.bench_function("forward", |run| {
            run.iter(|| {
                cpu.convolve(filters, &weights, Images::Maps(maps), spare.words_mut(), y.words_mut().table(outputs))
            })
        });
        group.bench_function("weight gradient", |run| {
            run.iter(|| {
                cpu.convolution_weight_gradient(
                    filters,
                    Images::Maps(maps),
                    spare.words_mut(),
                    dy.words().table(outputs),
                    gradient.words_mut(),
                )
            })
        });
        group.bench_function("input gradient", |run| {
            run.iter(|| {
                cpu.convolution_input_gradient(
                    filters,
                    &weights,
                    dy.words().table(outputs),
                    spare.words_mut(),
                    maps,
                    dx.words_mut().table(inputs),
                )
            })
        });
    }
}

/// What follows each minibatch. Here an element is a parameter.
fn optimiser(criterion: &mut Criterion) {
    let (cpu, layer) = (Cpu::new(1).unwrap(), Affine::new(0, 3136, 512));
    let (len, mut weights, mut group) =
        (layer.bias().end, weights(&cpu, layer), criterion.benchmark_group("optimiser"));
    let (gradient, mut moments) = (random(&cpu, len), [(); 2].map(|()| cpu.alloc(len).unwrap()));
    let step = AdamStep {
        is_taken: 1.0,
        gradient_scale: 1.0,
        beta1: 0.9,
        beta2: 0.999,
        rate: 1e-6,
        root_correction: 1.0,
        epsilon: 1e-5,
        decay: 1.0,
    };
    let [mut settings, mut totals] = [size_of::<AdamStep>() / 4, Totals::WORDS].map(|words| cpu.alloc(words).unwrap());
    cpu.upload(bytemuck::bytes_of(&step), settings.words_mut());
    group.throughput(Throughput::Elements(len as u64));
    group.bench_function("norm", |run| run.iter(|| cpu.sum_squares(gradient.words(), totals.words_mut())));
    group.bench_function("adam", |run| {
        run.iter(|| {
            cpu.adam(
                settings.words(),
                gradient.words(),
                moments.each_mut().map(|moment| moment.words_mut()),
                weights.flat.words_mut(),
            )
        })
    });
    group.bench_function("pack", |run| run.iter(|| cpu.pack(layer, &mut weights)));
}

criterion_group!(benches, dense, convolutions, optimiser);
criterion_main!(benches);
