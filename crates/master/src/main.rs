//! `gradhive-master`.

fn main() -> std::process::ExitCode {
    gradhive_launch::exit_with(gradhive_master::run(gradhive_launch::parse_args()))
}
