fn main() -> std::process::ExitCode {
    troupe::Troupe::new().main()
}
