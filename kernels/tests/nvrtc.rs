//! The real NVRTC needs no GPU. `make test` puts the one from its wheel on the loader's path.

#[test]
fn the_kernels_compile_for_every_architecture_from_turing_to_blackwell() {
    for architecture in [75, 80, 86, 89, 90, 100, 120] {
        let cubin = troupe_kernels::cuda::compile(architecture).expect("run this through `make test`");
        // An ELF file whose machine is EM_CUDA, which the test double's is not.
        assert_eq!((&cubin[..4], cubin[18]), (&b"\x7fELF"[..], 190), "sm_{architecture}");
    }
}
