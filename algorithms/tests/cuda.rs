//! The CUDA engine: on the real card under `make gpu-check`, and else on the double.

mod cases;

use std::process::Command;
use std::sync::LazyLock;

use anyhow::Result;
use troupe_algorithms::trial::{Findings, Trial};
use troupe_common::space::{Dtype, Space, Spaces};
use troupe_graph::{CandleDevice, Native};
use troupe_kernels::cuda::{Context, Cuda, Mode, Precision};
use troupe_kernels::{Buffer, Delivery, Kernels};

use self::cases::{config, expect_agreement, image, on_cpu, random, recipes, replaying};

const LOADED: &str = "TROUPE_TEST_LOADED_CUDA";
const CAPTURED: Mode = Mode { precision: Precision::F32, captures: true, fuses: true, is_implicit: false };

/// The loader reads its path only at a process's start, so a test is run again for the double. Gives all that it said.
fn on_double(test: &str, fault: &str) -> String {
    static DOUBLE: LazyLock<&str> = LazyLock::new(|| {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/double");
        let built =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fake-cuda/build.sh")).arg(folder).status();
        built.unwrap().success().then_some(folder).unwrap()
    });
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", test]).envs([("LD_LIBRARY_PATH", *DOUBLE), (LOADED, "1"), ("FAKE_GPU_BREAK", fault)]);
    let output = again.env_remove("CUDA_VISIBLE_DEVICES").output().unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()
}

/// `None` once the calling test has passed on the double, and has failed there with each of `faults`.
fn gpu(faults: &[&str]) -> Option<Cuda> {
    if std::env::var_os(LOADED).is_some() {
        return Some(Cuda::open(Context::open().unwrap(), &[]).unwrap());
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let report = on_double(&test, "");
    assert!(report.contains("ok. 1 passed"), "{report}");
    faults
        .iter()
        .for_each(|fault| assert!(on_double(&test, fault).contains("1 failed"), "it passes with broken {fault}"));
    None
}

fn run(trial: &Trial, cuda: &Cuda, mode: Mode) -> Result<Findings> {
    trial.run(&|plan, _| Ok(Box::new(Native::new(cuda.with(mode), plan)?)))
}

#[test]
fn whole_updates_match_autograd_and_graphs_change_no_bit() {
    let Some(cuda) = gpu(&[]) else { return };
    for (seed, trial) in (0..24).map(random).chain((0..9).map(replaying)).enumerate() {
        let expected =
            trial.run(&|plan, network| Ok(Box::new(network.candle_engine(plan, CandleDevice::Cpu)?))).unwrap();
        let plain = run(&trial, &cuda, Mode::PLAIN).unwrap();
        assert!(plain == run(&trial, &cuda, CAPTURED).unwrap(), "seed {seed}");
        expect_agreement(Ok(plain), &expected, seed);
    }
}

/// Small enough for compute-sanitizer.
#[test]
fn random_recipes_match_the_cpu() {
    let Some(cuda) = gpu(&[]) else { return };
    for (seed, trial) in (0..6).map(recipes::trial).enumerate() {
        expect_agreement(run(&trial, &cuda, CAPTURED), &trial.run(&on_cpu).unwrap(), seed);
    }
}

#[test]
fn every_kernel_matches_the_cpu() {
    let Some(cuda) = gpu(&["graphs", "products"]) else { return };
    for trial in Trial::of_every_kernel(&on_cpu).unwrap() {
        expect_agreement(run(&trial, &cuda, CAPTURED), &trial.run(&on_cpu).unwrap(), &trial.config.algo);
    }
}

#[test]
fn tf32_and_bf16_change_the_bits_and_little_else() {
    let Some(cuda) = gpu(&["tf32", "bf16"]) else { return };
    let config =
        config("envs = 8\nrollout.length = 16\ntrain.epochs = 1\ntrain.minibatches = 1\nnetwork.hidden = [256, 256]");
    let trial = Trial::new(&Spaces::new(cases::vector(5), Space::discrete(3)), config, &on_cpu).unwrap();
    let precisions = [Precision::F32, Precision::Tf32, if cuda.has_bf16() { Precision::Bf16 } else { Precision::Tf32 }];
    let [exact, tf32, bf16] = precisions.map(|precision| run(&trial, &cuda, Mode { precision, ..CAPTURED }).unwrap());
    assert!(tf32 != exact && bf16 != exact);
    tf32.resemble(&exact).and_then(|()| bf16.resemble(&exact)).unwrap();
}

/// Stacks, colours and floats, with windows that overlap, leave gaps or leave the edges out, and with few filters and many.
#[test]
fn implicit_convolutions_match_those_by_patches_and_the_cpu() {
    let Some(cuda) = gpu(&["convolve_", "share_gradient_", "join_gradient_", "map_gradient_"]) else { return };
    let (patches, implicit) = (Mode { precision: Precision::Tf32, ..CAPTURED }, Mode { is_implicit: true, ..CAPTURED });
    if !cuda.with(patches).has_tf32() {
        return println!("skipped: this GPU has no tensor cores for TF32");
    }
    let floats = Space::Box { dtype: Dtype::Float32, shape: vec![13, 14, 4], low: vec![None], high: vec![None] };
    let cases = [
        (image(&[4, 36, 40]), "[[32, 8, 4], [68, 4, 2], [8, 3, 1]]"),
        (image(&[17, 15, 3]), "[[12, 3, 1], [36, 2, 3], [4, 3, 2]]"),
        (image(&[2, 16, 18, 2]), "[[8, 2, 2], [6, 3, 1], [4, 3, 1]]"),
        (floats, "[[20, 5, 2]]"),
    ];
    for (observation, layers) in cases {
        let network = format!("network = {{ hidden = [8], shared = true, convolutions = {layers} }}");
        let config =
            config(&format!("envs = 3\nrollout.length = 2\ntrain.epochs = 2\ntrain.minibatches = 1\n{network}"));
        let trial = Trial::new(&Spaces::new(observation, Space::discrete(3)), config, &on_cpu).unwrap();
        let proved = trial.run(&|plan, _| {
            cuda.with(patches).check_implicit(&troupe_graph::convolutions(plan))?;
            Ok(Box::new(Native::new(cuda.with(implicit), plan)?))
        });
        let found = proved.unwrap();
        found.resemble(&trial.run(&on_cpu).unwrap()).unwrap();
        assert!(found != run(&trial, &cuda, CAPTURED).unwrap(), "{layers} were not implicit");
        assert!(found == run(&trial, &cuda, Mode { is_implicit: true, ..Mode::PLAIN }).unwrap());
    }
}

#[test]
fn a_minibatch_that_is_split_for_lack_of_memory_gives_the_same_update() {
    let Some(cuda) = gpu(&[]) else { return };
    for memory in ["none", "lstm"] {
        let network = format!("network = {{ memory = '{memory}', memory_size = 8 }}");
        let config =
            config(&format!("envs = 250\nrollout.length = 8\ntrain.epochs = 1\ntrain.minibatches = 1\n{network}"));
        let trial = Trial::new(&Spaces::new(Space::discrete(5), Space::discrete(3)), config, &on_cpu).unwrap();
        // The hidden layers' values and gradients alone take 4 MB for these 2000 rows.
        cuda.limit(|_| 2 << 20);
        expect_agreement(run(&trial, &cuda, CAPTURED), &trial.run(&on_cpu).unwrap(), memory);
    }
}

#[test]
fn a_parcel_arrives_before_it_is_unpacked_and_its_memory_is_not_taken_before_that() {
    let Some(cuda) = gpu(&["waits", "queries"]) else { return };
    let mut buffers = [cuda.alloc(3).unwrap()];
    for (at, number) in [1f32, 2.0, 3.0].into_iter().enumerate() {
        let parcel = cuda.courier().send(vec![number.to_le_bytes().to_vec().into()]).unwrap();
        cuda.unpack(&[Delivery { parcel: &parcel, part: 0, buffer: 0, at: 4 * at }], &mut buffers).unwrap();
    }
    let mut found = [0.0; 3];
    cuda.download(buffers[0].words(), &mut found).unwrap();
    assert_eq!(found, [1.0, 2.0, 3.0]);
}

#[test]
fn a_fetch_has_all_the_work_before_it_and_none_after() {
    let Some(cuda) = gpu(&["waits"]) else { return };
    let mut buffer = cuda.alloc(1).unwrap();
    let fetched = [1f32, 2.0].map(|number| {
        cuda.upload(&number.to_le_bytes(), buffer.words_mut());
        cuda.fetch(buffer.words()).unwrap()
    });
    cuda.zero(buffer.words_mut());
    assert_eq!(fetched.map(|own| own.get().unwrap()[0]), [1.0, 2.0]);
}

#[test]
fn uploads_that_fill_the_pinned_arena_many_times_all_arrive() {
    let Some(cuda) = gpu(&[]) else { return };
    const PIECE: usize = 700_000;
    let mut buffer = cuda.alloc(10 * PIECE).unwrap();
    for piece in 0..10 {
        cuda.upload(bytemuck::cast_slice(&vec![piece as f32; PIECE]), buffer.words_mut().skip(piece * PIECE));
    }
    let mut found = vec![0.0; 10 * PIECE];
    cuda.download(buffer.words(), &mut found).unwrap();
    assert!(found.iter().enumerate().all(|(i, &x)| x == (i / PIECE) as f32));
}

#[test]
fn a_capture_that_waits_is_refused_and_leaves_the_card_usable_without_graphs() {
    let Some(cuda) = gpu(&[]) else { return };
    let (cuda, waited_for) = (cuda.with(CAPTURED), cuda.alloc(1).unwrap());
    assert!(cuda.can_record() && cuda.record(|| cuda.download(waited_for.words(), &mut [0.0])).is_err());
    assert!(!cuda.can_record());
    let buffer = cuda.alloc(1).unwrap();
    assert_eq!(cuda.fetch(buffer.words()).unwrap().get().unwrap(), &[0.0]);
}
