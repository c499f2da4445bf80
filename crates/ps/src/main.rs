//! `gradhive-ps`.

#[global_allocator]
static ALLOCATOR: gradhive_process::ThreadBuffers = gradhive_process::ThreadBuffers;

fn main() -> std::process::ExitCode {
    gradhive_process::exit_with(gradhive_ps::run(gradhive_process::parse_args()))
}
