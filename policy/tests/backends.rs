//! The hand-written passes against candle's autograd, and the CUDA kernels against the CPU's.

use std::process::Command;
use std::sync::Arc;

use troupe_common::config::{self, Activation, Config, Memory};
use troupe_common::origin::Rules;
use troupe_common::seed::Rng;
use troupe_common::space::{Dtype, Space, Spaces};
use troupe_kernels::Kernels;
use troupe_kernels::cpu::{Cpu, Isa};
use troupe_kernels::cuda::{Context, Cuda};
use troupe_policy::autograd::Autograd;
use troupe_policy::parity::{Findings, Trial};
use troupe_policy::{Backend, Heads, Inputs, Native, Network, Sequence, Sequences, Use};

fn image(shape: [usize; 3]) -> Space {
    Space::Box { dtype: Dtype::Uint8, shape: shape.into(), low: vec![Some(0.0)], high: vec![Some(255.0)] }
}

/// Every kind of layer in turn, at sizes on both sides of each vector's, tile's and panel's width.
fn random(seed: u64) -> (Arc<Network>, Trial) {
    let mut rng = Rng(seed);
    let size = |rng: &mut Rng| [1, 2, 3, 4, 5, 7, 15, 16, 17, 31, 33, 48, 63, 64, 65, 70, 130, 259][rng.below(18)];
    let vector = |n| Space::vector(&vec![-1.0; n], &vec![1.0; n]);
    let mut parts = vec![vector(size(&mut rng))];
    parts.extend(
        (0..seed % 4 / 2 * (1 + seed % 2)).map(|_| image([7 + rng.below(6), 7 + rng.below(6), 1 + rng.below(4)])),
    );
    if seed % 5 == 3 {
        let floats = |shape: [usize; 3]| Space::Box {
            dtype: Dtype::Float32,
            shape: shape.into(),
            low: vec![None],
            high: vec![None],
        };
        parts.extend([floats([7, 9, 2]), vector(2), floats([8, 7, 3])]);
    }
    if seed % 8 == 2 {
        parts.remove(0);
    }
    let actions = [Space::discrete(size(&mut rng)), vector(1 + rng.below(6))];
    let action = Space::Tuple { items: actions[[0..1, 1..2, 0..2][rng.below(3)].clone()].to_vec() };
    let settings = config::Network {
        hidden: (0..rng.below(3)).map(|_| size(&mut rng)).collect(),
        activation: [Activation::Tanh, Activation::Relu][rng.below(2)],
        shared: rng.below(2) == 0,
        memory: [Memory::None, Memory::Lstm, Memory::Gru][seed as usize % 3],
        memory_size: size(&mut rng).min(35),
        convolutions: Some(vec![
            [size(&mut rng).min(18), 2 + rng.below(2), 1 + rng.below(2)],
            [1 + rng.below(9), 2, 1 + rng.below(2)],
        ]),
        ..Config::default().network
    };
    let network = Arc::new(
        Network::new(&Spaces::new(Space::Tuple { items: parts }, action), &settings, Rules::NEWEST, &[]).unwrap(),
    );
    let (count, length) =
        if settings.memory == Memory::None { (size(&mut rng), 1) } else { (size(&mut rng).min(33), 1 + rng.below(6)) };
    let trial = Trial::new(&network, count, length, seed);
    (network, trial)
}

fn run(kernels: impl Kernels, (network, trial): &(Arc<Network>, Trial)) -> Findings {
    trial.run(&mut Native::new(kernels, network.clone(), Use::Learning).unwrap()).unwrap()
}

#[test]
fn every_instruction_set_matches_autograd_on_random_networks() {
    for seed in 0..96 {
        let case = random(seed);
        let expected = case.1.run(&mut Autograd::new(case.0.clone(), candle_core::Device::Cpu).unwrap()).unwrap();
        for isa in Isa::available() {
            run(Cpu::with(isa, 1).unwrap(), &case)
                .agree_with(&expected, 1e-3)
                .unwrap_or_else(|error| panic!("seed {seed}, {isa:?}: {error}"));
        }
    }
}

/// Large layers take several passes, and look ahead. These have them in each shape of product.
#[test]
fn every_instruction_set_matches_autograd_on_the_nature_cnn() {
    let settings = config::Network { hidden: vec![300], shared: true, ..Config::default().network };
    let network = Arc::new(
        Network::new(&Spaces::new(image([84, 84, 4]), Space::discrete(6)), &settings, Rules::NEWEST, &[]).unwrap(),
    );
    let case = (network.clone(), Trial::new(&network, 13, 1, 0));
    let expected = case.1.run(&mut Autograd::new(network, candle_core::Device::Cpu).unwrap()).unwrap();
    for isa in Isa::available() {
        run(Cpu::with(isa, 1).unwrap(), &case)
            .agree_with(&expected, 1e-3)
            .unwrap_or_else(|error| panic!("{isa:?}: {error}"));
    }
}

/// An actor runs all its groups in one call, so a run's result rests on this.
#[test]
fn neighbouring_rows_and_the_other_head_change_no_bit() {
    for (seed, isa) in (0..48).flat_map(|seed| Isa::available().into_iter().map(move |isa| (seed, isa))) {
        let (network, rows, mut rng, mut inputs) = (random(seed).0, 23, Rng(seed), Inputs::default());
        inputs.resize(&network, rows);
        inputs.features.fill_with(|| rng.normal());
        inputs.frames.fill_with(|| rng.next_u64() as u8);
        inputs.states = (0..rows * network.state_width()).map(|_| rng.unit()).collect();
        let mut backend = Native::new(Cpu::with(isa, 1).unwrap(), network.clone(), Use::Learning).unwrap();
        backend.load(&network.initial_parameters(seed)).unwrap();
        backend.upload(&inputs).unwrap();
        let (width, starts) =
            (network.output_width(), (0..rows as u32).map(|row| Sequence { row, state: row }).collect::<Vec<_>>());
        let mut outputs = |together: usize, heads: Heads| {
            let mut all = vec![0.0; rows * width];
            for (starts, outputs) in starts.chunks(together).zip(all.chunks_mut(together * width)) {
                backend.forward(Sequences { starts, length: 1 }, heads, outputs, &mut []).unwrap();
            }
            all
        };
        for together in 1..9 {
            let (policy, value) = (outputs(together, Heads::Policy), outputs(together, Heads::Value));
            let parts: Vec<f32> =
                (0..rows * width).map(|i| if i % width == width - 1 { value[i] } else { policy[i] }).collect();
            assert_eq!(parts, outputs(rows, Heads::Both), "seed {seed}, {isa:?}, {together} rows at a time");
        }
    }
}

#[test]
fn threads_change_no_bit() {
    for seed in 0..24 {
        let network = random(seed).0;
        let case = (network.clone(), Trial::new(&network, 301, if network.state_width() > 0 { 3 } else { 1 }, seed));
        let alone = run(Cpu::new(1).unwrap(), &case);
        assert!([2, 5].into_iter().all(|threads| run(Cpu::new(threads).unwrap(), &case) == alone), "seed {seed}");
    }
}

/// The GPU to test on: the real one under `make gpu-check`, and else the double.
///
/// The loader reads its path only at a process's start. So for the double, the test runs itself
/// again and this returns `None`.
fn gpu(test: &str) -> Option<Cuda> {
    if std::env::var_os("TROUPE_TEST_LOADED_CUDA").is_some() {
        return Some(Cuda::open(Context::open().unwrap(), &[]).unwrap());
    }
    let double = tempfile::tempdir().unwrap();
    assert!(
        Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fake-cuda/build.sh"))
            .arg(double.path())
            .status()
            .unwrap()
            .success()
    );
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", test]).env("LD_LIBRARY_PATH", double.path()).env("TROUPE_TEST_LOADED_CUDA", "1");
    let output = again.env_remove("CUDA_VISIBLE_DEVICES").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}{}", String::from_utf8_lossy(&output.stderr));
    None
}

#[test]
fn cuda_matches_the_cpu_on_random_networks() {
    let Some(cuda) = gpu("cuda_matches_the_cpu_on_random_networks") else { return };
    for seed in 0..96 {
        let case = random(seed);
        let expected = run(Cpu::new(1).unwrap(), &case);
        run(cuda.try_clone().unwrap(), &case)
            .agree_with(&expected, 1e-3)
            .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
}

#[test]
fn cuda_with_too_little_memory_for_the_minibatch_gives_the_same_gradient() {
    let Some(cuda) = gpu("cuda_with_too_little_memory_for_the_minibatch_gives_the_same_gradient") else { return };
    for (memory, count, length) in [(Memory::None, 2000, 1), (Memory::Lstm, 250, 8)] {
        let settings = config::Network { memory, memory_size: 8, ..Config::default().network };
        let network = Arc::new(
            Network::new(&Spaces::new(Space::discrete(5), Space::discrete(3)), &settings, Rules::NEWEST, &[]).unwrap(),
        );
        let case = (network.clone(), Trial::new(&network, count, length, 0));
        cuda.limit(|total| total);
        let whole = run(cuda.try_clone().unwrap(), &case);
        // The hidden layers' values and gradients alone take 4 MB for these 2000 rows.
        cuda.limit(|_| 1 << 20);
        run(cuda.try_clone().unwrap(), &case).agree_with(&whole, 1e-4).unwrap();
    }
}
