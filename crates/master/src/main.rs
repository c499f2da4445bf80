//! `gradhive-master`.

fn main() -> std::process::ExitCode {
    gradhive_process::exit_with(gradhive_master::run(gradhive_process::parse_args()))
}
