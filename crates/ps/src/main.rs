//! `gradhive-ps`.

fn main() -> std::process::ExitCode {
    gradhive_launch::exit_with(gradhive_ps::run(gradhive_launch::parse_args()))
}
